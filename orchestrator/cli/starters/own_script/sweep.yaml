# orchestrator run sweep.yaml              measure, and get the verdict
# orchestrator run sweep.yaml --dry-run    only list the points
# Lists are swept. Paths are relative to this file.

# The script is started as torchrun would start it, and stopped once it has been measured.
# Add its arguments. To sweep one, write a key's or a param's name in braces, after the script's own flag:
#   train.py --batch-size {batch_per_worker} --layers {layers}
script: train.py
workers: auto                   # 1, 2, 4, ... as the cluster allows: one a GPU, or one a core without GPUs

# batch_per_worker: [16, 256]   # weak scaling: each worker keeps this batch
# params: {layers: [4, 12]}
# count: tokens                 # for language models
# budget: 20m                   # stop after this long, with what is known
