"""Observes a TensorFlow program. Start with `steps.TensorFlowObserver`."""
