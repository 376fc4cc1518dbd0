# Paths are relative to "/tmp/project"
workload: [mlp]
backend: [torch-ddp]
workers: [1, 2]
tensor_parallel: [1]
batch_per_worker: [8, 512]
model_size: [256]
device: [auto]
precision: [fp32]
grad_accumulation: [1]
cpus_per_worker: [auto]
name: mlp
repeats: 3
seconds: 0.2
timeout: 600.0
seed: 0
explain: true
trace: false
try_fixes: false
search: grid
count: samples
