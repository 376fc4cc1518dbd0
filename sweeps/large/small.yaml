# Which layout of a small Llama fits in 70 MB a worker, and which is fastest? Runs on two CPU cores.
workload: hf:small-llama.json
params: {seq_len: 128}
backend: [torch-ddp, torch-fsdp]
workers: [1, 2]
tensor_parallel: [1, 2]
options: {activation_checkpointing: [false, true]}
batch_per_worker: max
memory_per_worker: 70MB
seconds: 1
repeats: 3
