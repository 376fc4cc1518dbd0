"""Compares this product's reading of a job with another, in alternating pairs, since machines drift."""

import contextlib
import time
from dataclasses import dataclass

import numpy as np
import psutil
from scipy import stats

from orchestrator.api.running import open_executor
from orchestrator.measure.tasks import TimeTask
from orchestrator.report.progress import ProgressDisplay
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep


@dataclass(frozen=True)
class Ratio:
    """A geometric mean, with its 95% interval."""

    mean: float
    low: float
    high: float
    pairs: int

    def __str__(self):
        width = self.high - self.low
        return f"{self.mean:.3f} ({self.low:.3f} to {self.high:.3f}: {width:.3f} wide), {self.pairs} pairs"


def over(other, keys, pairs):
    """The throughput of the one point that the sweep `keys` have, measured on a private Ray, over `other()`."""

    def alone(pair):
        with _ray_suspended():
            return other()

    logs = []
    with _standing(keys) as measured:
        for pair in range(pairs):
            rates = {way: way(pair) for way in ((alone, measured) if pair % 2 else (measured, alone))}
            logs.append(np.log(rates[measured] / rates[alone]))
    low, high = np.exp(stats.ttest_1samp(logs, 0).confidence_interval())
    return Ratio(np.exp(np.mean(logs)), low, high, pairs)


def idle_cores(keys, seconds=10):
    """What a private Ray uses between two trials of this sweep."""
    with _standing(keys) as measured:
        measured(0)
        started = psutil.Process().children(recursive=True)
        before = sum(sum(process.cpu_times()[:2]) for process in started)
        time.sleep(seconds)
        return (sum(sum(process.cpu_times()[:2]) for process in started) - before) / seconds


@contextlib.contextmanager
def _standing(keys):
    """Gives a function from a repeat's number to its throughput."""
    sweep = read_sweep(keys | {"explain": False})
    with contextlib.closing(open_executor("local", ray=True)) as executor:
        dispatcher = Dispatcher(sweep, executor, ProgressDisplay())
        (point,) = expand(sweep, dispatcher.nodes)
        dispatcher.use_for([point])

        def measured(repeat):
            outcome = dispatcher.time(point, TimeTask(seconds=sweep.seconds, explain=sweep.explain), repeat).result
            if outcome.status != "ok":
                raise RuntimeError(outcome.error)
            return outcome.measured.samples_per_s

        yield measured


@contextlib.contextmanager
def _ray_suspended():
    """What Ray's daemons cost must count against the product alone."""
    started = psutil.Process().children(recursive=True)
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
    try:
        yield
    finally:
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
