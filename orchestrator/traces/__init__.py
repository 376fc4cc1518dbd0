"""Reads the traces of PyTorch's profiler, with no framework installed. `verdict.analyze` is the way in.

`events.py` makes one table of a file. `device.py` cuts each device's time into pieces, and `idle.py` lays the idle ones
on what the host was doing. `waiting.py` matches collectives across ranks. Every figure is a sum over those pieces.
"""
