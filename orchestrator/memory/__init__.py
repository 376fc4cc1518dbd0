"""The memory of a PyTorch job's tensors: estimated on fake ones, or measured on CPUs."""
