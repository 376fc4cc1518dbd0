"""Frozen dataclasses that every other package shares."""
