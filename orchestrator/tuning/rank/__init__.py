"""In a rank of a tuning trial: see what the job builds, and change it from outside."""

import gc
import importlib
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from orchestrator.backends import BACKENDS
from orchestrator.spec.tuning import Tuning
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.target import Script
from orchestrator.trial.trial import Process
from orchestrator.tuning.rank import patched, setup
from orchestrator.tuning.rank.builds import Builds


def install(process: Process, reporter: Reporter, tuning: Tuning, home: Path, folder: Path) -> Builds:
    """Hook the calls that a remedy can change. `home` is the sweep's folder, and `folder` the script's."""
    assert reporter.guarded
    target = process.trial.target
    gc.unfreeze()  # The user's own process walks its imports in every full collection.
    gc.collect()
    patched.install(tuning.sources)
    builds = Builds(tuning, home, folder, reporter.guarded.root)
    if tuning.survey:
        builds.proofs.append(partial(setup.prove, builds))
    hooks = importlib.import_module(f"{__package__}.{BACKENDS[target.backend].framework}_builds")
    hooks.install(builds, isinstance(target, Script))
    return builds


def seed_loaders(process: Process, epoch_batches: int) -> None:
    """Make each batch's random numbers the same, whichever process loads it."""
    if BACKENDS[process.trial.target.backend].framework == "torch":
        resolve_name(f"{__package__}.seeded:install")(epoch_batches)


def seed(process: Process) -> None:
    """Seed a script's random numbers, as a session does a job's."""
    target = process.trial.target
    torch = BACKENDS[target.backend].framework == "torch"
    for seeder in ("random:seed", "numpy.random:seed", "torch:manual_seed" if torch else "keras.utils:set_random_seed"):
        resolve_name(seeder)((target.seed + process.rank) % 2**32)
