"""Environment variables that turn on a library's debugging, or turn off one of its fast paths."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from orchestrator.entry_points import SET_VARIABLE, Layer
from orchestrator.patching import around
from orchestrator.secrets import shown
from orchestrator.settings.places import Places
from orchestrator.spec.setting import Setting, SettingKey
from orchestrator.trial.resources import Resources

# A variable is told by the words of its name, so that those of next year's versions are too.
_OF_A_LIBRARY = re.compile(
    r"(PY)?TORCH|CUDA_|CUBLAS|CUDNN|NCCL_|GLOO_|TF_|XLA_|KERAS_|ACCELERATE_|G?OMP_|KMP_|MKL|(ONEDNN|DNNL)_|PYTHON|MALLOC_"
)
_DEBUGS = re.compile(r"DEBUG(_MODE)?$|LAUNCH_BLOCKING|VERBOSE|_LOGS$|TRACEMALLOC|SANITIZER|DEVMODE|NAN_CHECK|CHECK_$")
_HOLDS_BACK = re.compile(r"DISABLE|_NO_|DETERMINISTIC|BLOCKING|_WORKSPACE_CONFIG|^NCCL_(ALGO|PROTO|NET|P2P_LEVEL|MAX_)")
_IN_PLAIN_PYTHON = re.compile(r"PURE_?PYTHON|(NO|DISABLE)_(C_?EXT|EXTENSIONS|SPEEDUPS|JIT)|IMPLEMENTATION=python$")
"""With these any library runs Python in place of its compiled code. They are matched with their values."""
_BINDS = re.compile(r"AFFINITY|PROC_BIND|_PLACES")
_NEEDS_GPU = re.compile(r"CUDA|CUBLAS|CUDNN|NCCL")
_OFF = ("", "0", "off", "false", "no", "none", "disabled", "warn", "version")


def keep_unset(resets: Collection[SettingKey]) -> None:
    """Keep the script from setting the variables that `resets` names. Its launcher was started without them."""
    names = {key.name for key in resets if key.kind == "variable"}

    def assign(proceed: Any, environ: Any, name: Any, value: Any) -> None:
        if os.fsdecode(name) not in names:
            proceed(environ, name, value)

    def set_default(original: Any, environ: Any, /, key: Any, value: Any) -> Any:
        # The original reads back what it has assigned, and would raise.
        return value if os.fsdecode(key) in names else original(environ, key, value)

    if names:
        SET_VARIABLE.intercept(Layer.TUNING, assign)
        around(type(os.environ), "setdefault", set_default)


def settings(places: Places, resources: Resources, is_bound: bool) -> Iterator[Setting]:
    """Yield this process's variables that may slow it. `is_bound` says that it lacks some of its node's cores."""
    for name, value in sorted(os.environ.items()):
        is_librarys = bool(_OF_A_LIBRARY.match(name))
        debugging = is_librarys and bool(_DEBUGS.search(name))
        holds_back = is_librarys and (_HOLDS_BACK.search(name) or (is_bound and _BINDS.search(name)))
        if value.lower() in _OFF or not (debugging or holds_back or _IN_PLAIN_PYTHON.search(f"{name}={value}")):
            continue
        where = places.of_variable(name)
        # The job's own code may heed a debugging variable that it sets, whatever device it is meant for.
        if _applies(name, resources, any_device=debugging and (where.file or "").endswith(".py")):
            text = f"{name}={shown(name, value)}"
            where = replace(where, code=where.code or text)
            key = SettingKey("variable", "environment", name)
            yield Setting(key, name, text, where, debugging=debugging, variable=name, suspicion=1.0)


def _applies(name: str, resources: Resources, any_device: bool) -> bool:
    """Return whether a variable can have an effect on this trial, and is not our own."""
    if name == "NCCL_DEBUG" and os.environ.get("NCCL_DEBUG_SUBSYS") == "INIT,GRAPH":  # See node/nccl.py.
        return False
    if "NCCL" in name and resources.workers == 1:
        return False
    return any_device or resources.on_gpu or not _NEEDS_GPU.search(name)
