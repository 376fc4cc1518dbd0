"""Runs a sweep as a Ray job, and brings its results back, through the Jobs address alone."""
