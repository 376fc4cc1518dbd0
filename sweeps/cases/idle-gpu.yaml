# A small network kept one GPU a quarter busy and the others idle. From what size does splitting it pay?
# Your own table: --set params.data=table.csv
# The original size, a small MNIST network: --set workload=cnn
workload: mlp
workers: [1, 2]
global_batch: 1024
model_size: [16, 64, 256, 1024]
repeats: 3
seconds: 0.6
