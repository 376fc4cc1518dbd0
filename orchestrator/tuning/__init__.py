"""Searches the remedies for one point, confirms the gain, and writes the patch. `rank/` runs in the trials."""
