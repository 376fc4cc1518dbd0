"""Blames settings by experiment: each suspect is put back to its default, and timed against the job as it is."""
