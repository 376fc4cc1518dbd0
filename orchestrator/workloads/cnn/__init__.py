"""A small network for MNIST-like images, which leaves a GPU mostly idle."""
