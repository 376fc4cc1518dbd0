"""Surveys a script with the real hooks, in a forked process and without a trial, which takes a tenth of a second."""

import gc
import multiprocessing
import os
import runpy
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from orchestrator.profiling import stacks
from orchestrator.remedies.case import Case
from orchestrator.remedies.table import REMEDIES
from orchestrator.spec.tuning import Finding, Tuning
from orchestrator.trial import frames
from orchestrator.tuning.rank import builds, setup, torch_builds
from tests.simulate import point

STEPS = 6
IMPORTS = """\
import collections, contextlib, copy, functools, gc, itertools, os, random, threading, time
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import *
"""


def _survey(folder, pipe):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    torch.set_num_threads(1)
    gc.freeze()  # The proofs search the heap, and need not search what the tests have left on it.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    frames._NOT_USERS += (str(Path(__file__).parents[3]),)  # The tests are no part of the user's code.
    stacks._role_by_name.cache_clear()
    seen = builds.Builds(Tuning(survey=True), folder, folder, "\0")
    seen.proofs.append(lambda program: setup.prove(seen, program))
    torch_builds.install(seen, is_script=True)
    steps = iter(range(1, STEPS + 1))

    def step(*_):
        if next(steps) == STEPS:
            seen.prove()
            pipe.send(seen.survey)
            for worker in multiprocessing.active_children():
                worker.kill()
            os._exit(0)

    register_optimizer_step_post_hook(step)
    runpy.run_path(str(folder / "train.py"), run_name="__main__")


@pytest.fixture
def survey(tmp_path):
    """Returns the case of a script, which is written after the usual imports."""

    def run(source, **settings):
        (tmp_path / "train.py").write_text(IMPORTS + textwrap.dedent(source))
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=_survey, args=(tmp_path, theirs))
        process.start()
        theirs.close()
        found = ours.recv()
        process.join()
        return Case(point(2, workload="train.py", **settings), found)

    return run


@pytest.fixture
def finding(survey):
    """Returns what is found of one remedy's condition in a script."""

    def run(name, source, **settings):
        case = survey(source, **settings)
        offered = REMEDIES[name].offers(case)
        found = (
            Finding("failed", offered) if isinstance(offered, str) else REMEDIES[name].change(case, offered[0]).finding
        )
        assert "could not be analysed" not in found.why
        return found

    return run
