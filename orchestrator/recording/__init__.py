"""Records the user's own run, and reads records into the tables that a sweep would have written.

`launching` starts a line so that each of its Pythons runs `startup/sitecustomize.py`, which hands those that import a
framework to `rank/`. Each rank appends to a file of its own, in the layout of `format`.

`reading` parses such a file, and `starts` sorts the files into runs and their restarts. `joining` puts the ranks' steps
side by side, for `pricing`, `slow_ranks`, `slowdowns` and `hangs`. `tables` drives these.
"""
