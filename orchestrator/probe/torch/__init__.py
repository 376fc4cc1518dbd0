"""How a PyTorch script is watched."""
