"""Trials of a script that builds its own Ray Train trainer."""
