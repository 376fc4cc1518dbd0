"""Pure functions from tables of trials to answers."""
