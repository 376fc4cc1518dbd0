"""A DDP script whose rate is a formula of its remedies, behind a fake executor."""

import contextlib
import math
import random
from itertools import pairwise

from orchestrator.profiling.device_task import DeviceTask
from orchestrator.report.wording import word
from orchestrator.results.folder import Folder
from orchestrator.spec.launch import THREAD_VARIABLES
from orchestrator.spec.profile import SiteRow
from orchestrator.spec.result import TimeResult
from orchestrator.spec.tuning import PROVED, Built, Survey
from orchestrator.sweep.reading import read_sweep
from orchestrator.tuning.run import tune_sweep
from orchestrator.tuning.tasks import TuningResult
from tests.fake_executor import FakeExecutor, Listener, quiet, timed

THREE_FAULTS = {"persistent_workers": 0.03, "no_sync": 0.04, "num_threads": 0.03}
"""What each takes off a step, which is 0.05 s with none of them."""
PROOFS = ("data", "one_pass", "synced_reads", "no_gradient_hook", "gradients_untouched", "threads_unread", "fusable")
PROOFS += ("weights_fixed", "resumable_fused", "compilable")


def _flags(trial):
    """The numbers that the script's own flags are given."""
    words = pairwise(trial.target.launch_line)
    return {flag.removeprefix("--"): int(value) for flag, value in words if value.isdigit()}


def switched_on(trial):
    names = {"accumulation": "no_sync", "threads": "num_threads", "model": "numerics"}
    edits = getattr(trial.task, "edits", ())
    return (
        {names.get(edit.kind, edit.keyword or "compression"): edit.code for edit in edits}
        | _flags(trial)
        | {name: value for name, value in trial.resources.env.items() if name not in THREAD_VARIABLES}
    )


class Script(FakeExecutor):
    """`effect(on)` multiplies the step's time, or gives a failed result. `loss(on)` is that of a seeded run."""

    def __init__(self, faults=THREE_FAULTS, noise=0.01, seed=0, effect=lambda on: 1, loss=lambda on: 1.0):
        super().__init__(cpus=2)
        self.faults, self.noise, self.effect, self.loss, self._random = faults, noise, effect, loss, random.Random(seed)
        self.findings, self.facts = dict.fromkeys(PROOFS, PROVED), {}

    def step_s(self, on):
        return 0.05 + sum(cost for name, cost in self.faults.items() if name not in on)

    def run(self, trial):
        if isinstance(trial.task, DeviceTask):
            return self.trace(trial)
        self.ran.append(trial)
        on = switched_on(trial)
        if isinstance(effect := self.effect(on), TimeResult):
            return effect
        step_s = self.step_s(on) * effect * math.exp(self._random.gauss(0, self.noise))
        result = timed(trial, step_s, whole_run_samples_per_s=16 / step_s, loss=self.loss(on), replicas=2)
        watched = quiet(trial, step_time_s=step_s, loader_start_s=self.faults.get("persistent_workers", 0))
        sites = [SiteRow("train.py", 1, "", "backward", 0.002 + self.faults.get("no_sync", 0))]
        return TuningResult(**vars(result), whole_run=watched.whole_run, sites=sites, survey=self._survey())

    def _survey(self):
        ddp = {"find_unused_parameters": False, "gradient_as_bucket_view": False, "static_graph": False}
        facts = {
            "loader": {"num_workers": 1, "prefetch_factor": 2, "persistent_workers": False},
            "ddp": ddp | {"broadcast_buffers": True, "buffers": 2, "buffers_change": True, "unused": False},
            "accumulation": {"syncs": 4 if "no_sync" in self.faults else 1},
            "optimizer": {},
            "threads": {},
            "model": {"convolutions": False, "sharded": 0},
            "setup": {"cores": 1, "threads": 2 if "num_threads" in self.faults else 1},
        }
        return Survey(
            [Built(kind, 0, facts=own | self.facts.get(kind, {})) for kind, own in facts.items()],
            findings=self.findings,
        )


def tune_on(executor, folder, *settings, allow=(), line="train.py"):
    (folder / "train.py").touch()
    sweep = read_sweep({"script": line, "base_dir": folder}, settings)
    with contextlib.ExitStack() as held:
        return tune_sweep(sweep, Folder(folder / "out"), executor, Listener(), allow, held, word)
