# A model of the shape of Llama 3 70B. --dry-run shows what fits, on any machine.
workload: hf:llama-70b.json
params: {seq_len: 4096}
backend: torch-fsdp
precision: bf16
gpus: [16, 32, 64]
tensor_parallel: [1, 2, 4, 8]
options: {activation_checkpointing: [false, true]}
batch_per_worker: max
memory_per_worker: 78GB
search: adaptive
timeout: 30m
