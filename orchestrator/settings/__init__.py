"""Finds what a job has otherwise than by default, and for an experiment puts such a setting back. It runs in the ranks.

Each module watches one kind of setting, and both notes it and resets it, so that the two cannot disagree. `watch.py` is
the way in. `suspects.py` then asks the call tree which is worth a trial, and `tuning/experiments/` runs it.
"""
