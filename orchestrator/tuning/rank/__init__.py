"""Runs in each rank of a tuning trial: records the objects that the job builds, and edits them at run time."""

import gc
import random
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from orchestrator.backends import framework_of
from orchestrator.settings.watch import SettingsWatch
from orchestrator.spec.setting import SettingKey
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
    resets = [key for key in (SettingKey.of_edit(edit.kind) for edit in tuning.edits) if key]
    if resets or (tuning.survey and target.is_users_code):
        builds.settings = SettingsWatch(process, reporter, home, folder, resets)
    if tuning.survey:
        builds.proofs.append(partial(setup.prove, builds))
    resolve_name(framework_of(target.backend).tuning)(builds, isinstance(target, Script))
    return builds


def seed_loaders(process: Process, epoch_batches: int) -> None:
    """Make each batch's random numbers the same, whichever process loads it."""
    loader_seeding = framework_of(process.trial.target.backend).loader_seeding
    if loader_seeding:
        resolve_name(loader_seeding)(epoch_batches)


def seed(process: Process) -> None:
    """Seed Python's, NumPy's and the framework's generators with the trial's seed plus this process's rank."""
    target = process.trial.target
    number = (target.seed + process.rank) % 2**32
    random.seed(number)
    np.random.seed(number)
    resolve_name(framework_of(target.backend).seeder)(number)
