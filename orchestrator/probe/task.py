"""A trial of an unedited script, in one training process."""

import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy as np

from orchestrator import job
from orchestrator.backends import BACKENDS
from orchestrator.errors import InputError, Unsupported
from orchestrator.measure.peers import Peers
from orchestrator.node import child, postmortem
from orchestrator.node.child import Reporter
from orchestrator.probe import files, huggingface, lightning, trackers
from orchestrator.probe.steps import MIN_STEPS_OF_SHORT_RUN, Probe
from orchestrator.probe.view import View
from orchestrator.spec.trial import Process, Trial

_NO_GPU = ("not compiled with cuda", "no cuda gpus", "no nvidia driver", "nccl", "_cuda_setdevice", "no supported gpu")


def run(process: Process, reporter: Reporter) -> None:
    check(process.trial)
    np.random.seed()  # Forked ranks would all draw the launcher's numbers.
    view = enter_view(process.trial, reporter.folder.parent, Path.cwd())
    probe = attach(process, Peers(process), reporter, child.leave)
    importlib.import_module(f"{__package__}.{BACKENDS[process.trial.backend].framework}.launch").install(probe)
    lightning.install(probe)
    try:
        run_script(process.trial)
        finish(probe)
    except BaseException as error:
        fail(process.trial, reporter, error, view)
        child.leave(1)


def check(trial: Trial) -> None:
    if BACKENDS[trial.backend].asynchronous:
        raise Unsupported("the probe cannot follow a script's steps on parameter servers. Write it as a KerasJob.")
    if trial.options:
        raise Unsupported(f"a script chooses its own {', '.join(trial.options)}. Sweep its flags through params.")
    if trial.count == "declared" and not trial.batch_per_worker:
        raise InputError("count: declared needs a batch to trust. Give batch_per_worker or global_batch.")


def enter_view(trial: Trial, scratch: Path, home: Path) -> View:
    """From here on, this process reads the user's files and writes to scratch."""
    view = View(scratch, home)
    if trial.folder:
        view.guard(Path(trial.folder))
    os.chdir(view.home)
    os.environ.update(PWD=str(view.home), PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True
    folder = view.home
    if trial.script[0] != "-m":
        original = view.original(str(Path(trial.script[0]).expanduser()))
        view.guard(original.parent)
        folder = Path(view.to_write(str(original))).parent
    sys.path.insert(0, str(folder))
    trackers.install(scratch)
    files.install(view)
    huggingface.install(trial, view)
    return view


def attach(process: Process, peers: Peers, reporter: Reporter, leave: Callable[[int], NoReturn]) -> Probe:
    """Start watching for steps. `leave` is called with an exit status once the trial is over."""
    probe = Probe(process, peers, reporter, leave)
    hooks = importlib.import_module(f"{__package__}.{BACKENDS[process.trial.backend].framework}.steps")
    probe.subject = hooks.Hooks(probe)
    job.step_listeners.append(probe.step_marked)
    return probe


def run_script(trial: Trial) -> None:
    """As `__main__`, in the view. Returns if it ends well."""
    try:
        if trial.script[0] == "-m":
            sys.argv = list(trial.script[1:])
            runpy.run_module(trial.script[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(trial.script)
            runpy.run_path(str(Path(sys.path[0], Path(trial.script[0]).name)), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            if not isinstance(ending.code, int):
                print(ending.code, file=sys.stderr)
            status = ending.code if isinstance(ending.code, int) else 1
            raise InputError(f"the script exited with status {status} before it was timed.") from None


def finish(probe: Probe) -> None:
    """The script has ended by itself."""
    if probe.script_ended():
        return
    if probe.done:
        raise InputError(
            f"the script ended after {len(probe.done)} steps, and timing needs {MIN_STEPS_OF_SHORT_RUN} or more. "
            "Give it more epochs or steps: it is stopped once enough is timed."
        )
    raise InputError(
        f"the script ended, and the probe saw no training step of {probe.trial.backend}. If it does train, check "
        "`backend`, or call orchestrator.step(samples=...) after each step."
    )


def fail(trial: Trial, reporter: Reporter, error: BaseException, view: View) -> None:
    """As `Reporter.fail`, with the script's last output, and its paths as the user knows them."""
    report, log = reporter.report, reporter.folder / child.LOG
    output = postmortem.last_output(log.read_bytes()[-8000:].decode(errors="replace")) if log.exists() else ""
    if isinstance(error, EOFError) and "when reading a line" in str(error):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        error = InputError(
            f"the script waits for input ({Path(frame.filename).name}, line {frame.lineno}), and a trial has no "
            "keyboard. Pass it the flag that skips the question."
        )
    measured = report.status is not None
    reporter.fail(error)
    if measured or not report.error:
        return
    if trial.device == "cpu" and any(words in str(error).lower() for words in _NO_GPU):
        report.error = (
            f"the script needs a GPU, and this trial has none. Use --gpus, or its flag for the CPU.\n{report.error}"
        )
    report.error = f"{report.error}{output}".replace(str(view.root), "")
    reporter.save()
