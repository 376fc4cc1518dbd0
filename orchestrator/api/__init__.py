"""The Python interface: `run`, `tune`, `rehearse` and `doctor` measure, and `load` opens stored `Results`."""
