workload: job.py:build
workers: [1, 2, 4]
global_batch: 16
params: {step_ms: 30}
options: {bucket_mb: 5}
env: {HF_TOKEN: made-up-0123456789}
repeats: 3
seconds: 0.1
try_fixes: true
