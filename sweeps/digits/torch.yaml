# A PyTorch job of your own: does a second worker pay at a small batch, and at a large one?
# Needs scikit-learn, for its data.
name: digits-torch
workload: torch_job.py:build
backend: torch-ddp
workers: [1, 2]
batch_per_worker: [32, 512]
model_size: 512  # the width of the hidden layers
repeats: 3
seconds: 0.5
