"""Trials on a Ray cluster, through Tune and Train. The only package that imports Ray."""
