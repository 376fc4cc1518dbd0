"""What a trial changes in a TensorFlow script."""
