"""The results folder: its tables, how they are stored, and other people's timings."""
