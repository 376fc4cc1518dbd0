"""The loop: ask the search, hand the trial to an executor, store the result."""
