"""A trial of an unedited script, in one training process."""

import os
import re
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import numpy as np

from orchestrator.accelerators import ACCELERATOR
from orchestrator.backends import BACKENDS, framework_of
from orchestrator.entry_points import MAKE_FOLDER, Layer
from orchestrator.errors import InputError, Unsupported
from orchestrator.guard.entry import Guarded
from orchestrator.measure.instrument import Instrument
from orchestrator.measure.peers import Peers
from orchestrator.measure.tasks import TrainingTask
from orchestrator.node import child, postmortem
from orchestrator.patching import around_when_imported
from orchestrator.probe import ending, huggingface, ignite, interpreter
from orchestrator.probe.steps import MIN_STEPS_OF_SHORT_RUN, Probe, script_of
from orchestrator.spec.launch import RANK_VARIABLES
from orchestrator.spec.link import Rehearsal
from orchestrator.spec.report import Report
from orchestrator.trial import output
from orchestrator.trial.frames import current_stack
from orchestrator.trial.reporter import LOG, Reporter
from orchestrator.trial.target import Script
from orchestrator.trial.trial import Process, Trial

_LAUNCHER = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)|accelerate\W+launch|['/]deepspeed[' ]")
_LAUNCHER_MODULES = ("accelerate.commands.launch", "torch.distributed.run", "deepspeed.launcher")
_NO_RANK = re.compile(rf"\b({'|'.join(RANK_VARIABLES)})\b|process group has not been initialized")
_MENTIONS_GPU = re.compile(rf"\bgpus?\b|\b{ACCELERATOR.torch_device_type}\b", re.IGNORECASE)


def train(task: TrainingTask[Any], process: Process, reporter: Reporter) -> None:
    """Run the script under the task's instrument, and end the process once that has had enough steps."""
    script = script_of(process.trial)
    check(script)
    np.random.seed()  # Forked ranks would all draw the launcher's numbers.

    home = Path.cwd()
    guarded = reporter.guarded
    assert guarded
    enter_script(process, reporter.report, guarded)
    instrument = task.instrument(process, reporter, home, Path(sys.path[0]))
    stage = resolve_name(Rehearsal.stage)(process, reporter) if process.rehearses else None
    probe = attach(process, Peers(process), reporter, instrument, child.leave)
    probe.stage = stage
    resolve_name(framework_of(script.backend).launch)(probe)
    _notice_other_starts(probe)
    if not probe.ranked:
        for name in RANK_VARIABLES:
            os.environ.pop(name, None)

    end = partial(_end, probe, reporter)
    ending.watch(probe, end)
    if stage:
        stage.script_starts()
    instrument.script_starts()
    try:
        interpreter.run_script(process.launch, process.local_rank if probe.ranked else None, guarded)
    except BaseException as error:
        end(error)
    end(None)


def check(script: Script) -> None:
    """Raise if the script has a parameter-server backend, backend options, or `count: declared` with no batch."""
    if BACKENDS[script.backend].asynchronous:
        raise Unsupported("the probe cannot follow a script's steps on parameter servers. Write it as a KerasJob.")
    if script.options:
        raise Unsupported(f"a script chooses its own {', '.join(script.options)}. Sweep its flags through params.")
    if script.count == "declared" and not script.batch_per_worker:
        raise InputError("count: declared needs a batch to trust. Give batch_per_worker or global_batch.")


def enter_script(process: Process, report: Report, guarded: Guarded) -> None:
    """Prepare this process to run the script's code, whether or not training will be timed here."""
    home = guarded.as_user_knows(str(Path.cwd()))
    interpreter.enter_folder(process.launch, guarded)
    interpreter.note_files_read(process.launch, report, guarded, home)
    huggingface.install(process.trial.resources)
    ending.mark_statements()


def attach(
    process: Process, peers: Peers, reporter: Reporter, instrument: Instrument, leave: Callable[[int], NoReturn]
) -> Probe:
    """Create and return the `Probe` that times the script's steps. It calls `leave(exit_status)` when done."""
    if process.world_size > 1:
        MAKE_FOLDER.intercept(Layer.PROBE, _make_folder_once)
    probe = Probe(process, peers, reporter, instrument, leave)
    probe.framework = resolve_name(framework_of(probe.script.backend).probe)(probe)
    if probe.journal:
        huggingface.profile(probe.journal)
        ignite.profile(probe.journal)
    return probe


def _make_folder_once(proceed: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Accept a folder that exists, since copies of a single-process script each make the same one."""
    try:
        proceed(path, *args, **kwargs)
    except FileExistsError:
        if not Path(os.fsdecode(path)).is_dir():
            raise


def _notice_other_starts(probe: Probe) -> None:
    """Have the trial start again in another way if the script turns out to start Ray, or a launcher, itself."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        starts_process = event in ("subprocess.Popen", "os.system", "os.exec")
        if starts_process and not probe.done and (_LAUNCHER.search(str(arguments[:2])) or _is_in_launcher()):
            probe.start_again("line")

    if probe.script.own_trainer:
        around_when_imported("ray:init", lambda *_, **__: probe.start_again("ray_train"))
    if probe.script.start == "typed" and not probe.process.launch.ranked:
        sys.addaudithook(audit)


def _is_in_launcher() -> bool:
    """Return whether the script has called a launcher as a function."""
    return any(frame.f_globals.get("__name__", "").startswith(_LAUNCHER_MODULES) for frame in current_stack())


def _end(probe: Probe, reporter: Reporter, error: BaseException | None) -> NoReturn:
    """Report how the script's training ended, and end the process."""
    error = error or conclude(probe)
    if not error:
        child.leave(0)
    if probe.script.start == "typed" and not probe.done:  # It may only have been started in the wrong way.
        last_lines = "".join(traceback.format_exception(error)[-2:])
        if not probe.ranked and _NO_RANK.search(last_lines):
            probe.start_again("ranks")
        if probe.ranked and not probe.resources.on_gpu and ACCELERATOR.missing_error.search(str(error)):
            probe.start_again("copies")
    fail(probe.process.trial, reporter, error)
    child.leave(1)


def conclude(probe: Probe) -> Exception | None:
    """Save the report of a script whose training ended by itself. Return None, or the error if that cannot be done."""
    try:
        if probe.script_ended():
            return None
    except Exception as error:
        return error
    if probe.done:
        return InputError(
            f"the script ended after {len(probe.done)} steps, and timing needs {MIN_STEPS_OF_SHORT_RUN} or more. "
            "Give it more epochs or steps: it is stopped once enough is timed."
        )
    return InputError(
        f"the script ended, and the probe saw no training step of {probe.script.backend}. If it does train, check "
        "`backend`, or call orchestrator.step(samples=...) after each step."
    )


def fail(trial: Trial[Any], reporter: Reporter, error: BaseException) -> None:
    """Report an error as `Reporter.fail` does, and add the script's last output, with paths as the user knows them."""
    report = reporter.report
    printed = postmortem.last_output(output.tail(reporter.folder / LOG, 8000))
    if isinstance(error, EOFError) and "when reading a line" in str(error):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        error = InputError(
            f"the script waits for input ({Path(frame.filename).name}, line {frame.lineno}), and a trial has no "
            "keyboard. Pass it the flag that skips the question."
        )
    was_measured = report.status is not None
    reporter.fail(error)
    if was_measured or not report.error:
        return
    if not trial.resources.on_gpu and _wanted_gpu(error, printed):
        advice = "the script needs a GPU, and this trial has none. Use --gpus, or its flag for the CPU.\n"
        report.error = advice + report.error
    report.error += reporter.guarded.as_user_knows(printed) if reporter.guarded else printed
    reporter.save()


def _wanted_gpu(error: BaseException, printed: str) -> bool:
    """Return whether the error says that no GPU was found, or the script exited with a last line that mentions one."""
    if ACCELERATOR.missing_error.search(str(error)):
        return True
    last_line = printed.rpartition("\n")[2]
    return isinstance(error, InputError) and bool(_MENTIONS_GPU.search(last_line))
