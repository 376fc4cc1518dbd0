"""Ray in a job that has only part of its machine."""

import contextlib
import os

import pytest

from orchestrator.executors.ray.address import RayTarget
from orchestrator.executors.ray.executor import RayExecutor


@pytest.mark.slow
def test_a_private_ray_offers_only_the_cores_that_the_sweep_is_bound_to():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        executor = RayExecutor(RayTarget(None))
    finally:
        os.sched_setaffinity(0, cores)
    with contextlib.closing(executor):
        assert [node.cpus for node in executor.nodes()] == [1]
