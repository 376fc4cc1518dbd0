"""Says why a point scales as it does: its costs by cause, the lines of source that they arise on, and their remedies.

It builds on the verdicts of `analysis`, which never imports it. `summarize.py` is the way in.
"""
