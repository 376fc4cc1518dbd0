"""Observes a PyTorch program. Start with `steps.TorchObserver`."""
