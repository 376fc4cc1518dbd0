"""Chooses the trial that comes next, from the stored rows alone. It starts no process and needs no Ray."""
