# Paths are relative to "/tmp/project"
script: torchrun train.py
workers: [2]
tensor_parallel: [1]
device: [auto]
precision: [fp32]
grad_accumulation: [1]
cpus_per_worker: [auto]
name: train
timeout: 600.0
seed: 0
explain: true
watch: 1.5
trace: false
try_fixes: false
search: grid
budget: 100.0
count: samples
