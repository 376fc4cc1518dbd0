"""Times training inside each rank, and combines the ranks' timings into a trial's measurements."""
