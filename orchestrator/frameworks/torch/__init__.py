"""The PyTorch code that scripts and jobs share. Only a training process imports it."""
