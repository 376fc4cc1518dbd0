import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

from orchestrator.measure.local import run_trial
from orchestrator.node.supervisor import Node
from orchestrator.spec.trial import SCRIPT_TASK, Trial

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture(scope="package")
def node():
    """One for all these tests, so that each framework is imported once."""
    node = Node("127.0.0.1")
    yield node
    node.close()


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
        return run_trial(node, Trial(line, tuple(shlex.split(line)), task=SCRIPT_TASK, **settings))

    return run


@pytest.fixture
def measure(sweep):
    """As `sweep`, for a trial that must succeed."""

    def run(*args, **settings):
        outcome = sweep(*args, **settings)
        assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
        return outcome

    return run
