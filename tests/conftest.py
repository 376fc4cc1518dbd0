import contextlib
import os

import pytest

from orchestrator.node.node import Node
from orchestrator.secrets import marks
from tests.bench import Bench
from tests.ray_head import head

# Tests run side by side, so they disturb each other. Those of disturbance itself take this away.
os.environ["ORCHESTRATOR_DISTURBANCE"] = "ignore"


@pytest.fixture(autouse=True)
def no_secret_seen(monkeypatch):
    """A process remembers each secret that it has seen, which would reach into other tests."""
    monkeypatch.setattr(marks, "seen", set())


@pytest.fixture(scope="session")
def cluster():
    """One head with two CPUs, from `ray start --head`, for every test that needs Ray."""
    with head("--num-cpus=2", "--num-gpus=0") as started:
        yield started


@pytest.fixture(scope="session")
def node():
    """One for all tests, so that each framework is imported once."""
    with contextlib.closing(Node()) as made:
        yield made


@pytest.fixture
def bench(node):
    return Bench(node)
