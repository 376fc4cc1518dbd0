"""In a rank of a tuning trial: see what the job builds, and change it from outside."""

import gc
import importlib
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from orchestrator.backends import BACKENDS
from orchestrator.profiling import profiler as watcher
from orchestrator.spec.report import Report
from orchestrator.trial.trial import Trial
from orchestrator.tuning.rank import patched, setup
from orchestrator.tuning.rank.builds import Builds


def install(trial: Trial, report: Report, home: Path, folder: Path, root: str = "\0") -> None:
    """`home` is the sweep's folder, `folder` the script's, and `root` what the file guard puts before both."""
    if not trial.tuning:
        return
    gc.unfreeze()  # The user's own process walks its imports in every full collection.
    gc.collect()
    patched.install(trial.tuning.sources)
    builds = Builds(trial.tuning, home, folder, root)
    if trial.tuning.survey:
        report.survey = builds.survey
        builds.proofs.append(partial(setup.prove, builds))
        watcher.end_listeners.append(builds.prove)
    importlib.import_module(f"{__package__}.{BACKENDS[trial.backend].framework}_builds").install(builds, trial)


def seed(trial: Trial, rank: int) -> None:
    """For a script, as a session does for a job."""
    number = (trial.seed + rank) % 2**32
    torch = BACKENDS[trial.backend].framework == "torch"
    for seeder in ("random:seed", "numpy.random:seed", "torch:manual_seed" if torch else "keras.utils:set_random_seed"):
        resolve_name(seeder)(number)
