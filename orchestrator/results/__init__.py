"""The results folder: the schema of its tables, and how they are written, locked and read."""
