# GPU count by batch by model size, on one node of eight. On a smaller machine, what does not fit is skipped.
workload: transformer
workers: [1, 2, 4, 8]
nodes: 1
batch_per_worker: [1, 4, 16, 64]
model_size: [256, 512, 1024]
precision: bf16
params: {depth: 6, sequence_length: 512, vocabulary: 32768}
budget: 1h
