"""AlexNet: many parameters for its arithmetic, so that exchanging gradients costs the most."""
