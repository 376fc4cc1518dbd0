from orchestrator.backends import BACKENDS
from orchestrator.node.combine import combine
from tests.needs import ROOT
from tests.trials import make_trial


class Bench:
    """Real training processes on this machine, with no Ray."""

    def __init__(self, node):
        self.node = node
        node.code_dir = ROOT / "tests/known"

    def trial(self, backend="torch-ddp", job="planted", **settings):
        file = "torch_jobs.py" if BACKENDS[backend].framework == "torch" else "keras_jobs.py"
        return make_trial(
            **{"workload": f"{file}:{job}", "backend": backend, "batch_per_worker": 10, "timeout_s": 90} | settings
        )

    def run(self, *arguments, **settings):
        trial = self.trial(*arguments, **settings)
        return combine(trial, self.node.run_alone(trial))

    def measured(self, *arguments, **settings):
        outcome = self.run(*arguments, **settings)
        assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
        return outcome.measured

    def weights(self, *arguments, steps=5, **settings):
        trial = self.trial(*arguments, steps=steps, **settings)
        endings = self.node.run_alone(trial)
        outcome = combine(trial, endings)
        assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
        return endings[0].report.trained.weights[0]
