"""`rehearse --gpu-type`: rehearses on simulated GPUs, whose operators take the time that a model of prices gives.

`prices/` is that model, and needs no torch. `rank/` runs inside a trial.
"""
