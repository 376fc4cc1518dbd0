# An image tagger that ran slower on two cards than on one, fed by Python through train_on_batch.
# Which costs what: the feed, or the loop?
# The original size: --set model_size=64 --set params.depth=50
workload: resnet
backend: tf-mirrored
workers: [1, 2]
batch_per_worker: 4
model_size: 8
params:
  image_size: 128
  classes: 8434
  multi_label: true
  depth: 10
  augment: 2                   # plain Python for each image, which holds the interpreter lock
  feed: [generator, pipeline]
  loader_workers: 2            # for the pipeline
options:
  loop: [train_on_batch, fit, step]
repeats: 3
seconds: 0.8
