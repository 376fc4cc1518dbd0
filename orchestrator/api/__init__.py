"""The Python interface: `run` a sweep, or `load` results, and ask the `Results`."""
