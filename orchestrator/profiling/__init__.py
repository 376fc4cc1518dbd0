"""Profiles a point: a longer run that finds recurring work, such as validation, and the lines that time goes to."""
