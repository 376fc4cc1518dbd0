"""A trial of an unedited script, in one training process."""

import contextlib
import importlib
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib.util import source_from_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import numpy as np

from orchestrator import job
from orchestrator.backends import BACKENDS
from orchestrator.errors import InputError, Unsupported
from orchestrator.guard.entry import Guarded
from orchestrator.measure.instrument import Instrument
from orchestrator.measure.peers import Peers
from orchestrator.measure.tasks import TrainingTask
from orchestrator.node import child, postmortem
from orchestrator.patching import around, on_import
from orchestrator.probe import ending, huggingface, lightning
from orchestrator.probe.steps import MIN_STEPS_OF_SHORT_RUN, Probe, script_of
from orchestrator.spec.launch import RANK_VARIABLES, Launch
from orchestrator.spec.link import Rehearsal
from orchestrator.spec.report import Report
from orchestrator.trial import output
from orchestrator.trial.frames import is_users
from orchestrator.trial.reporter import LOG, Reporter
from orchestrator.trial.target import Script
from orchestrator.trial.trial import Process, Trial

_NO_GPU = re.compile(
    r"not compiled with cuda|no cuda gpus|no nvidia driver|nccl|_cuda_setdevice|no supported gpu|device_ids and output",
    re.I,
)
_LAUNCHER = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)|accelerate\W+launch|['/]deepspeed[' ]")
_NO_RANK = re.compile(rf"\b({'|'.join(RANK_VARIABLES)})\b|process group has not been initialized")


def train(task: TrainingTask[Any], process: Process, reporter: Reporter) -> None:
    """Run the script under the task's instrument, and end the process once that has had enough steps."""
    trial, launch, script = process.trial, process.launch, script_of(process.trial)
    check(script)
    np.random.seed()  # Forked ranks would all draw the launcher's numbers.
    home, guarded = Path.cwd(), reporter.guarded
    assert guarded
    enter_script(process, reporter.report, guarded)
    instrument = task.instrument(process, reporter, home, Path(sys.path[0]))
    stage = resolve_name(Rehearsal.stage)(process, reporter) if process.rehearses else None
    probe = attach(process, Peers(process), reporter, instrument, child.leave)
    probe.stage = stage
    importlib.import_module(f"{__package__}.{BACKENDS[script.backend].framework}.launch").install(probe)
    lightning.install(probe)
    if script.own_trainer:  # Its source names a trainer, which it may or may not use.
        on_import("ray", lambda ray: around(ray, "init", lambda *_, **__: probe.start_again("ray_train")))
    if script.start == "typed" and not launch.ranked:
        sys.addaudithook(partial(_notice_launchers, probe))
    ranked = probe.ranked
    for name in () if ranked else RANK_VARIABLES:
        os.environ.pop(name, None)

    def end(error: BaseException | None) -> NoReturn:
        error = error or conclude(probe)
        if not error:
            child.leave(0)
        if script.start == "typed" and not probe.done:
            if not ranked and _NO_RANK.search("".join(traceback.format_exception(error)[-2:])):
                probe.start_again("ranks")
            if ranked and trial.resources.device == "cpu" and _NO_GPU.search(str(error)):
                probe.start_again("copies")
        fail(trial, reporter, error)
        child.leave(1)

    ending.watch(probe, end)
    instrument.script_starts()
    try:
        run_script(launch, process.local_rank if ranked else None, guarded)
    except BaseException as error:
        end(error)
    end(None)


def _notice_launchers(probe: Probe, event: str, arguments: tuple[Any, ...]) -> None:
    if (
        event in ("subprocess.Popen", "os.system", "os.exec")
        and not probe.done
        and _LAUNCHER.search(str(arguments[:2]))
    ):
        probe.start_again("line")


def check(script: Script) -> None:
    if BACKENDS[script.backend].asynchronous:
        raise Unsupported("the probe cannot follow a script's steps on parameter servers. Write it as a KerasJob.")
    if script.options:
        raise Unsupported(f"a script chooses its own {', '.join(script.options)}. Sweep its flags through params.")
    if script.count == "declared" and not script.batch_per_worker:
        raise InputError("count: declared needs a batch to trust. Give batch_per_worker or global_batch.")


def enter_script(process: Process, report: Report, guarded: Guarded) -> None:
    """Its folder and its path, as Python would set them."""
    launch, home = process.launch, guarded.as_user_knows(str(Path.cwd()))
    os.chdir(launch.cwd)
    os.environ["PWD"] = str(Path.cwd())
    folder = Path.cwd() if launch.argv[0] == "-m" else _script_path(launch, guarded).parent
    sys.path.insert(0, str(folder))
    sys.path[1:1] = [str(Path(entry).absolute()) for entry in launch.env.get("PYTHONPATH", "").split(":") if entry]
    # The user's own `datasets.py` must win over a library of that name which the launcher has imported.
    if is_users(f"{folder}/"):
        own = {path.stem for path in folder.glob("*.py")} | {path.parent.name for path in folder.glob("*/__init__.py")}
        own -= {*sys.stdlib_module_names, "orchestrator"}
        for name in [name for name in sys.modules if name.partition(".")[0] in own]:
            del sys.modules[name]

    def note_file(path: str) -> None:
        with contextlib.suppress(ValueError):
            path = source_from_cache(path)
        if is_users(path := os.path.normpath(guarded.as_user_knows(path))) and len(report.read) < 1000:
            report.read.add(path.removeprefix(f"{home}/"))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and report.setup_s is None and isinstance(arguments[0], str) and arguments[1] == "r":
            note_file(str(Path(arguments[0]).absolute()))

    for path in launch.read:
        note_file(path)
    sys.addaudithook(audit)
    huggingface.install(process.trial.resources)
    ending.mark_statements()


def attach(
    process: Process, peers: Peers, reporter: Reporter, instrument: Instrument, leave: Callable[[int], NoReturn]
) -> Probe:
    """Start watching for steps. `leave` is called with an exit status once the trial is over."""

    def mkdir(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Copies of a single-process script each make the same folder."""
        try:
            original(path, *args, **kwargs)
        except FileExistsError:
            if not Path(os.fsdecode(path)).is_dir():
                raise

    if process.world_size > 1:
        around(os, "mkdir", mkdir)
    probe = Probe(process, peers, reporter, instrument, leave)
    hooks = importlib.import_module(f"{__package__}.{BACKENDS[probe.script.backend].framework}.steps")
    probe.subject = hooks.Hooks(probe)
    if probe.journal:
        huggingface.watch(probe.journal)
    job.step_listeners.append(probe.step_marked)
    return probe


def run_script(launch: Launch, local_rank: int | None, guarded: Guarded) -> None:
    """As `__main__`. Returns if it ends well."""
    words = list(launch.argv)
    if launch.ranked:  # Some launchers pass the rank as a flag too.
        words = [
            re.sub(r"^(--local[-_]rank=)\d+$", rf"\g<1>{-1 if local_rank is None else local_rank}", w) for w in words
        ]
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            runpy.run_path(str(_script_path(launch, guarded)), run_name="__main__")
    except SystemExit as exited:
        if exited.code:
            if not isinstance(exited.code, int):
                print(exited.code, file=sys.stderr)
            status = exited.code if isinstance(exited.code, int) else 1
            # Hydra, for one, prints an exception and then exits.
            cause = exited.__context__ if isinstance(exited.__context__, Exception) and status == 1 else None
            raise cause or InputError(f"the script exited with status {status} before it was timed.") from None


def _script_path(launch: Launch, guarded: Guarded) -> Path:
    """The guard may have moved HOME, for the caches in it."""
    return Path(guarded.as_user_knows(str(Path(launch.argv[0]).expanduser()))).absolute()


def conclude(probe: Probe) -> Exception | None:
    """The script's training has ended by itself. Returns why that leaves nothing to report, if it does."""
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
    """As `Reporter.fail`, with the script's last output, and its paths as the user knows them."""
    report, printed = reporter.report, postmortem.last_output(output.tail(reporter.folder / LOG, 8000))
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
    gave_up = isinstance(error, InputError) and re.search(r"\bgpus?\b|\bcuda\b", printed.rpartition("\n")[2], re.I)
    if trial.resources.device == "cpu" and (gave_up or _NO_GPU.search(str(error))):
        advice = "the script needs a GPU, and this trial has none. Use --gpus, or its flag for the CPU.\n"
        report.error = advice + report.error
    report.error += reporter.guarded.as_user_knows(printed) if reporter.guarded else printed
    reporter.save()
