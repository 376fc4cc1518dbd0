"""What a trial changes in a PyTorch script."""
