# Paths are relative to "/tmp/project"
script: torchrun --nproc-per-node 2 train.py 8 --wandb-key made-up-9876543210
workers: [1, 2]
device: [auto]
precision: [fp32]
grad_accumulation: [1]
cpus_per_worker: [auto]
name: script
repeats: 2
seconds: 0.1
timeout: 600.0
seed: 0
explain: true
try_fixes: false
search: grid
count: samples
