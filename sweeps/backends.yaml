# One job under every backend.
workload: mlp
backend: [torch-ddp, torch-fsdp, tf-multiworker, tf-mirrored, tf-central-storage, tf-parameter-server]
workers: [1, 2]
cpus_per_worker: 0.5           # so that two workers and their parameter server fit two cores; on GPUs, remove it
batch_per_worker: 1024
model_size: 512
repeats: 3
seconds: 0.6
