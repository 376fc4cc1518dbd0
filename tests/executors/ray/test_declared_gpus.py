"""Placement on a cluster that declares GPUs. None need exist."""

import contextlib
import json
import os
from unittest import mock

import pytest

from orchestrator.executors.ray.address import RayTarget
from orchestrator.executors.ray.executor import RayExecutor
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep
from tests.known.devices import TellDevices
from tests.ray_head import head


@pytest.mark.slow
def test_each_rank_has_its_own_device_and_mirrored_has_them_all(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6,7")  # so that Ray's ids differ from the ranks
    sweep = read_sweep({"workload": "mlp", "backend": ["torch-ddp", "tf-multiworker", "tf-mirrored"], "gpus": [2, 3]})
    seen = {}
    with (
        head("--num-cpus=3", "--num-gpus=3") as started,
        mock.patch.dict(os.environ, started.env, clear=True),
        contextlib.closing(RayExecutor(RayTarget(started.address))) as cluster,
    ):
        dispatcher = Dispatcher(sweep, cluster, mock.Mock())
        points = [
            point for point in expand(sweep, dispatcher.nodes) if point.workers == 3 or point.backend == "torch-ddp"
        ]
        dispatcher.use_for(points)
        for point in points:
            outcome = dispatcher.run(point, TellDevices())
            assert outcome.status == "ok", outcome.error
            lines = [line.removeprefix("DEVICES ") for line in outcome.log.splitlines() if line.startswith("DEVICES")]
            seen[point.backend, point.workers] = [
                (each["visible"], each["local_rank"]) for each in map(json.loads, lines)
            ]
    assert seen == {
        ("torch-ddp", 2): [("5,6", 0), ("5,6", 1)],
        ("torch-ddp", 3): [("5,6,7", 0), ("5,6,7", 1), ("5,6,7", 2)],
        ("tf-multiworker", 3): [("5,6,7", 0), ("5,6,7", 1), ("5,6,7", 2)],
        ("tf-mirrored", 3): [("5,6,7", 0)],
    }
