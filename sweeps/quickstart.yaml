# The same MLP under PyTorch and TensorFlow: about two minutes on two cores.
# A small batch spends its step syncing gradients; a large batch pays for the all-reduce.
workload: mlp
backend: [torch-ddp, tf-multiworker]
workers: auto                 # 1, 2, 4, ... as many as fit
batch_per_worker: [16, 2048]
model_size: [128, 512]        # width of the hidden layers
repeats: 3
seconds: 0.6
