"""Profiles a point: one long look at its training, for work that recurs and for the lines that time goes to."""
