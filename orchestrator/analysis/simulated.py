"""What a simulated step's parts say: what bounds it, and how far the real one may be from it.

The device's, the host's and the link's times are each drawn from a log-normal distribution. A step lasts as long as
the slower of host and device, plus as much of the faster one as was not hidden in the simulation. All points use the
same draws, since a GPU or a host that is slower than we think is so at every worker count.
"""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.ratios import Ratio

HOST_ERROR = 0.3
"""The standard deviation of the logarithm of the host's time: the rented machine is not this one."""
OWN_ERROR = 0.015
"""The same for what differs from point to point, such as a kernel's speed at another batch."""
DEVICE_BOUND = 0.8
"""A device that computes for this share of the step is what bounds it."""
_DRAWS = 4000


class _Draws(NamedTuple):
    device: np.ndarray
    host: np.ndarray
    link: np.ndarray
    own: np.ndarray


@cache
def _standard_normal() -> _Draws:
    half = np.random.default_rng(0).standard_normal((len(_Draws._fields), _DRAWS // 2))
    return _Draws(*np.concatenate([half, -half], axis=1))


def with_interval(point: CurvePoint) -> CurvePoint:
    """Return a simulated point with its step's 80% interval and its bound. Any other is returned as it is."""
    if point.device_s is None or not point.step_time_s:
        return point
    low, high = np.quantile(_steps_s(point), (0.1, 0.9)).tolist()
    step_s = point.step_time_s
    return replace(point, step_time_low_s=min(low, step_s), step_time_high_s=max(high, step_s), bound=_bound(point))


def speedup(ratio: Ratio, point: CurvePoint, baseline: CurvePoint) -> Ratio:
    """Return a simulated point's speed-up with the 95% interval that the errors of its parts give."""
    assert point.step_time_s and baseline.step_time_s
    slower = (_steps_s(point) / point.step_time_s) / (_steps_s(baseline) / baseline.step_time_s)
    slower *= np.exp(math.sqrt(2) * OWN_ERROR * _standard_normal().own)
    low, high = np.quantile(ratio.value / slower, (0.025, 0.975)).tolist()
    return Ratio(ratio.value, min(low, ratio.value), max(high, ratio.value))


def _steps_s(point: CurvePoint) -> np.ndarray:
    """Return the step's time in each draw."""
    step_s, device_s, host_s = point.step_time_s or 0, point.device_s or 0, point.host_s or 0
    link_s = point.exposed_link_s or 0
    draws = _standard_normal()
    link_change_s = step_s * (point.link_error or 0) / 2 * draws.link  # That error is a 95% bound.
    busy = device_s * np.exp((point.device_error or 0) * draws.device) + np.maximum(0, link_s + link_change_s)
    host = host_s * np.exp(HOST_ERROR * draws.host)

    slower_s, faster_s = max(device_s + link_s, host_s), min(device_s + link_s, host_s)
    unhidden = min(1, max(0, (step_s - slower_s) / faster_s)) if faster_s else 0
    rest_s = step_s - slower_s - unhidden * faster_s
    return np.asarray(np.maximum(busy, host) + unhidden * np.minimum(busy, host) + rest_s)


def _bound(point: CurvePoint) -> str:
    """Return `device`, or else what keeps the device idle for longest."""
    step_s, device_s = point.step_time_s or 0, point.device_s or 0
    if device_s >= DEVICE_BOUND * step_s:
        return "device"
    idle_s = {"link": point.exposed_link_s or 0, "loader": point.data_wait_s or 0}
    idle_s["host"] = step_s - device_s - sum(idle_s.values())
    return max(idle_s, key=idle_s.__getitem__)
