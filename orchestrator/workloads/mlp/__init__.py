"""A multi-layer perceptron, on synthetic data or a table of the user's."""
