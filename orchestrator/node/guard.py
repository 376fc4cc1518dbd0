"""The file guard: the kernel keeps a script's writes from the user's files, by an overlay or else by Landlock."""

import contextlib
import functools
import getpass
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import landlock

from orchestrator.node import overlay

CHOICE = "ORCHESTRATOR_FILE_GUARD"
"""`landlock` or `none`, to do without the better guards."""
WRITABLE = "ORCHESTRATOR_WRITABLE"
"""More folders that trials may really write to, joined by colons."""
_HOME_CACHES = (".cache", ".keras/datasets", ".keras/models", ".triton", ".nv", "tensorflow_datasets", "nltk_data")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TFDS_DATA_DIR"),
    *("TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
)
_HOMES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")
_IN_A_HOME = ("hub", "datasets", "xet", "modules", "assets", "accelerate", "huggingface", "torch", "torch_extensions")


def writable(cwd: Path) -> list[Path]:
    """Model, data and compiler caches, or each trial would download and compile anew."""
    with contextlib.suppress(KeyError, OSError):  # Where PyTorch would put it.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}")
    named = [cwd / Path(os.environ[name]).expanduser() for name in _CACHE_VARIABLES if os.environ.get(name)]
    for cache in (Path.home() / ".cache", *named):
        with contextlib.suppress(OSError):
            cache.mkdir(exist_ok=True)
    caches = [cache.resolve() for cache in (*named, *(Path.home() / name for name in _HOME_CACHES))]
    for home in ((cwd / os.environ[name]).resolve() for name in _HOMES if os.environ.get(name)):
        # It may be a whole scratch disk. Then only the libraries' own folders in it are caches.
        if home in caches and "cache" not in str(home) and {each.name for each in home.glob("*/")} - {*_IN_A_HOME}:
            caches = [cache for cache in caches if cache != home] + [home / name for name in _IN_A_HOME]
    asked = [cwd / folder for folder in os.environ.get(WRITABLE, "").split(":") if folder]
    return [cache for cache in caches if cache.is_dir() and not cwd.is_relative_to(cache)] + asked


def enter_overlay(shared: Path) -> bool:
    """`shared` is the trial's scratch. Its parent stays writable."""
    cwd = Path.cwd()
    return CHOICE not in os.environ and overlay.enter(shared, cwd, [shared.parent, *writable(cwd)])


def refuse_writes_outside(folders: Sequence[Path]) -> None:
    """In this thread and all that it starts, if the kernel has Landlock."""
    if os.environ.get(CHOICE) != "none" and _has_landlock():
        access = landlock.FSAccess
        rules = landlock.Ruleset(access.all() & ~(access.EXECUTE | access.READ_FILE | access.READ_DIR))
        rules.allow(*(folder for folder in (*folders, Path("/dev"), Path("/proc")) if folder.is_dir()))
        rules.apply()


@functools.cache
def exists() -> bool:
    """Whether this machine has either guard."""
    if os.environ.get(CHOICE) == "none":
        return False
    if _has_landlock():
        return True
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as shared:
        code = f"import runpy, pathlib; p = pathlib.Path({shared!r}); "
        code += f"exit(not runpy.run_path({overlay.__file__!r})['enter'](p, p, []))"
        return not subprocess.run([sys.executable, "-c", code], capture_output=True).returncode


def _has_landlock() -> bool:
    with contextlib.suppress(landlock.LandlockError, OSError):
        return bool(landlock.landlock_abi_version())
    return False
