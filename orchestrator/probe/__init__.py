"""Times an unedited training script from inside its own process."""
