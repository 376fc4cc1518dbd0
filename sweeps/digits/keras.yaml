# A Keras job of your own: does a second worker pay at a small batch, and at a large one?
# Needs scikit-learn, for its data.
name: digits-keras
workload: keras_job.py:build
backend: tf-multiworker
workers: [1, 2]
batch_per_worker: [32, 512]
model_size: 512  # the width of the hidden layers
repeats: 3
seconds: 0.5
