"""A GPU that keeps time and memory, on which the real CUDA build of torch runs with no GPU.

`native/cuda/` stands in for NVIDIA's libraries, and `native/torch/` gives small tensors their values. `build` compiles
both, and `environment.variables` returns what makes a process load them. docs/gpus.md says what is real.
"""
