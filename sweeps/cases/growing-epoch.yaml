# An "epoch" of 1,000 steps took longer with every GPU added. At a fixed batch per GPU it also held more samples:
# the weak curve shows that, beside the strong one, which holds the work of a step.
# The original size: --set workers=1,2,3,4 --set model_size=64 --set params.depth=101 --set params.image_size=1024
workload: resnet
workers: [1, 2]
batch_per_worker: 8
global_batch: 8
model_size: 8
params: {depth: 10, image_size: 128, augment: 2, feed: generator}    # loading is single-threaded
repeats: 3
seconds: 1
