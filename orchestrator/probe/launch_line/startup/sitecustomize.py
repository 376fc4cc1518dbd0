"""Runs as each Python of a launch line starts. The one that would train leaves a record of itself, and stops.

That is the first that a launcher starts, or else the first to build an optimizer or reach for other processes.
Any Python may run this file, so it keeps to old syntax, and imports a library only in our own environment.
"""

from __future__ import annotations

import json
import os
import runpy
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

LAUNCHED = "ORCHESTRATOR_LAUNCHED"
TRAINING = {
    "torch": (
        "optim.Optimizer.__init__",
        "autograd.backward",
        "distributed.init_process_group",
        "multiprocessing.spawn",
    ),
    "lightning.fabric.fabric": ("Fabric.__init__",),
    "lightning.pytorch.trainer.trainer": ("Trainer.__init__",),
    "pytorch_lightning.trainer.trainer": ("Trainer.__init__",),
    "tensorflow": ("GradientTape.__init__",),
    "keras": ("Model.compile",),
    "tf_keras": ("Model.compile",),
    "ray": ("init",),
}


def _arguments() -> list[str]:
    """Return this Python's arguments, less the interpreter's own flags."""
    words = list(getattr(sys, "orig_argv", sys.argv)[1:])
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c"):
        takes_value = words[0] in ("-W", "-X")
        del words[: 2 if takes_value else 1]
    return words


def _snapshot(files: str | None, folder: Path) -> str | None:
    """Copy the folder `files` as it is now, by hard links, and return the copy's path, or None if there is none."""
    if not files or not Path(files).exists():
        return None
    copy = str(folder / f"files-{os.getpid()}")
    subprocess.run(["cp", "-al", files, copy], check=False)
    return copy


def _is_a_read(event: str, arguments: tuple[Any, ...]) -> bool:
    """Return whether an audit event opens a file outside the installed libraries for reading."""
    return (
        event == "open" and isinstance(arguments[0], str) and arguments[1] == "r" and "-packages/" not in arguments[0]
    )


def watch(order: dict[str, Any]) -> None:
    """Log the files that this Python reads. Once it is known to train, write how it was started, and block for ever.

    `order` gives the `folder` to write in, the `files` to snapshot, and the `prefix` of our Python environment.
    """
    folder = Path(order["folder"])
    words = _arguments()
    if hasattr(os, "sched_getaffinity"):  # Those of the outermost Python hold for all ranks, unlike a rank's own.
        os.environ.setdefault("ORCHESTRATOR_LINE_CORES", ",".join(map(str, sorted(os.sched_getaffinity(0)))))
    record = {
        "argv": words,
        "cwd": str(Path.cwd()),
        "env": dict(os.environ),
        "prefix": sys.prefix,
        "files": _snapshot(order["files"], folder),
    }
    launched = LAUNCHED in os.environ or "LOCAL_RANK" in os.environ
    read = os.open(folder / "read", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def stop(*_: Any, **__: Any) -> None:
        draft = folder / f"launch-{os.getpid()}"
        draft.write_text(json.dumps(record))
        draft.replace(folder / "launch.json")
        threading.Event().wait()  # If it ended, the line would go on to whatever follows training.

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if _is_a_read(event, arguments):
            os.write(read, os.fsencode(f"{Path(arguments[0]).absolute()}\n"))
        elif event == "import" and sys.prefix != order["prefix"] and arguments[0] in ("torch", "tensorflow"):
            stop()

    if launched and words[:1] != ["-c"]:
        stop()
    sys.addaudithook(audit)
    if sys.prefix == order["prefix"]:
        _hook(stop)


def _hook(stop: Any) -> None:
    """Stop at the first sign of training, and have each launcher start just one process, on this node."""
    from wrapt import register_post_import_hook, wrap_function_wrapper

    had_thread_count = "OMP_NUM_THREADS" in os.environ

    def torchrun(original: Any, _: Any, given: Any, named: Any) -> None:
        """Start one process here, in place of the rendezvous."""
        _, program, words = given[:3]
        command = [program, *words] if isinstance(program, str) else [sys.executable, *words]
        command = [str(word).replace("${local_rank}", "0") for word in command]
        env = os.environ | {"LOCAL_RANK": "0", "ORCHESTRATOR_TORCHRUN": "1"}
        if not had_thread_count and "accelerate.commands.launch" not in sys.modules:
            env.pop("OMP_NUM_THREADS", None)  # `torchrun` chose it for the line's number of processes, not the trial's.
        sys.exit(subprocess.run(command, env=env, check=False).returncode)

    def accelerate(original: Any, _: Any, given: Any, named: Any) -> Any:
        command, env = original(*given, **named)
        return command, env | {LAUNCHED: "1"}

    def enough_for_accelerate(original: Any, _: Any, given: Any, named: Any) -> Any:
        if given[0].multi_gpu and given[0].num_processes == 1:  # which it refuses
            given[0].num_processes = 2
        return original(*given, **named)

    def deepspeed(original: Any, _: Any, given: Any, named: Any) -> Any:
        """Keep it on this node, whatever hosts it was given."""
        flags = original(*given, **named)
        vars(flags).update(hostfile="", include="", exclude="", num_nodes=-1, num_gpus=-1, force_multi=False)
        flags.bind_cores_to_rank = False  # It would give this one process, and so each rank, a thread for every core.
        return flags

    hooks = [(module, name, stop) for module, names in TRAINING.items() for name in names] + [
        ("torch.distributed.launcher.api", "launch_agent", torchrun),
        ("accelerate.commands.launch", "prepare_simple_launcher_cmd_env", accelerate),
        ("accelerate.commands.launch", "launch_command", enough_for_accelerate),
        ("deepspeed.launcher.runner", "parse_args", deepspeed),
    ]
    for module, name, hook in hooks:
        register_post_import_hook(partial(wrap_function_wrapper, name=name, wrapper=hook), module)


if "ORCHESTRATOR_LAUNCH_LINE" in os.environ and not hasattr(sys, "orchestrator_watches"):
    vars(sys)["orchestrator_watches"] = True
    ORDER = json.loads(os.environ["ORCHESTRATOR_LAUNCH_LINE"])
    runpy.run_path(ORDER["guard"])  # This file hides the guard's.
    watch(ORDER)
