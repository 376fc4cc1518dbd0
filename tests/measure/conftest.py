from dataclasses import replace

import pytest

from orchestrator.backends import BACKENDS
from orchestrator.measure.local import run_processes
from orchestrator.node.combine import combine
from orchestrator.node.supervisor import Node
from orchestrator.spec.trial import Trial
from tests.needs import ROOT


class Bench:
    """Real training processes on this machine, with no Ray."""

    def __init__(self):
        self.node = Node("127.0.0.1", ROOT / "tests/known")

    def trial(self, backend="torch-ddp", job="planted", **settings):
        file = "torch_jobs.py" if BACKENDS[backend].framework == "torch" else "keras_jobs.py"
        return replace(Trial(f"{file}:{job}", backend=backend, batch_per_worker=10, timeout_s=90), **settings)

    def run(self, *arguments, **settings):
        trial = self.trial(*arguments, **settings)
        return combine(trial, run_processes(self.node, trial))

    def measured(self, *arguments, **settings):
        outcome = self.run(*arguments, **settings)
        assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
        return outcome.measured

    def weights(self, *arguments, steps=5, **settings):
        trial = self.trial(*arguments, steps=steps, **settings)
        endings = run_processes(self.node, trial)
        outcome = combine(trial, endings)
        assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
        return endings[0].report.weights[0]


@pytest.fixture(scope="session")
def bench():
    made = Bench()
    yield made
    made.node.close()
