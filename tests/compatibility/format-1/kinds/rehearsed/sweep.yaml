# Paths are relative to "/tmp/project"
script: torchrun train.py
workers: [1, 8]
tensor_parallel: [1]
device: [auto]
precision: [fp32]
grad_accumulation: [1]
cpus_per_worker: [auto]
name: train
repeats: 3
seconds: 0.4
timeout: 600.0
seed: 0
explain: true
watch: 2.0
trace: false
try_fixes: false
search: grid
count: samples
