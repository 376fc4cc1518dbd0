# orchestrator run sweep.yaml              measure, and get the verdict
# orchestrator run sweep.yaml --dry-run    only list the points
# Lists are swept. Paths are relative to this file.

workload: job.py:build
workers: [1, 2]                 # one a GPU, or one a core without GPUs. auto: 1, 2, 4, ... as the cluster allows
batch_per_worker: [16, 1024]    # weak scaling: each worker keeps this batch
model_size: 512                 # ctx.model_size

# A quick first look. Without these two, each point is measured until its verdict is clear.
repeats: 3
seconds: 1

# global_batch: 1024            # strong scaling: the workers share this batch
# nodes: [1, 2]                 # spread the workers over exactly this many nodes
# backend: [tf-multiworker, tf-mirrored]
# precision: [fp32, bf16]
# params: {lr: 0.01}            # ctx.params
# try_fixes: true               # also measure the remedies
# budget: 20m                   # stop after this long, with what is known
