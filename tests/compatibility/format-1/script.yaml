script: torchrun --nproc-per-node 2 train.py 8 --wandb-key made-up-9876543210
workers: [1, 2]
repeats: 2
seconds: 0.1
