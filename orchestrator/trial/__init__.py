"""What a trial is: a target to train, the resources to train it on, and one task."""
