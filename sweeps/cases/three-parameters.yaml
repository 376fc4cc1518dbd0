# A polynomial with three coefficients seemed slower on more GPUs, because start-up and making the data were timed too.
# The original size: --set global_batch=100000000
workload: polynomial
backend: [torch-ddp, tf-mirrored]
workers: [1, 2]
global_batch: 4000000
params: {feed: generator}      # under tf-mirrored, one generator makes the points for both workers
repeats: 4
seconds: 0.8
