"""Rehearses many workers on one device: rank 0 runs alone, and its collectives take the time that a link would."""
