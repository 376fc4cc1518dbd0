"""How a TensorFlow script is watched."""
