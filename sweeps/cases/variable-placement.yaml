# With the variables on the CPU, ResNet scaled and AlexNet did not. Both frameworks get an equal job here.
# `variables: gpu` is skipped where there is no GPU. `orchestrator doctor` shows which GPUs can reach each other.
# The original size: --set model_size=64 --set params.image_size=224 --set params.classes=1000
workload: [alexnet, resnet]
backend: [tf-central-storage, torch-ddp]
workers: auto
batch_per_worker: 16
options: {variables: [cpu, gpu]}
repeats: 3
seconds: 0.8
