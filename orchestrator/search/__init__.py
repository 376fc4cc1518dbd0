"""Which trial comes next. Pure: no process, no Ray."""
