import shlex
import shutil
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.node.combine import combine
from tests.trials import make_trial

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def folder(tmp_path):
    """The user's folder, with the example scripts in it."""
    return Path(shutil.copytree(SCRIPTS, tmp_path / "project"))


@pytest.fixture
def sweep(node, folder):
    """Runs one trial of a script line. `source` becomes train.py."""

    def run(line="train.py", source=None, **settings):
        if source:
            (folder / "train.py").write_text(textwrap.dedent(source))
        node.code_dir = folder
        settings = {"batch_per_worker": 0, "seconds": 0.2, "timeout_s": 120} | settings
        trial = make_trial(words=tuple(shlex.split(line)), **settings)
        result = combine(trial, node.run_alone(trial))
        if result.start_again:
            trial = replace(trial, target=trial.target.started_as(result.start_again))
            result = combine(trial, node.run_alone(trial))
        return result

    return run


@pytest.fixture
def measure(sweep):
    """As `sweep`, for a trial that must succeed."""

    def run(*args, **settings):
        outcome = sweep(*args, **settings)
        assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
        return outcome

    return run
