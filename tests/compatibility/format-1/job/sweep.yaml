# Paths are relative to "/tmp/project"
workload: ['job.py:build']
backend: [torch-ddp]
workers: [1, 2, 4]
global_batch: [16]
device: [auto]
precision: [fp32]
grad_accumulation: [1]
cpus_per_worker: [auto]
params:
  step_ms: [30]
options:
  bucket_mb: [5]
env:
  HF_TOKEN: [<secret-73d12f>]
name: job
repeats: 3
seconds: 0.1
timeout: 600.0
seed: 0
explain: true
try_fixes: true
search: grid
count: samples
