"""Redirects writes to caches into a layer that lasts for the sweep, so nothing is downloaded or compiled twice.

The layer is an overlay mount where that is possible. Otherwise it is a `View`, and the cache's environment variables
are pointed into it, since native code opens these files too. Either way the originals stay as they are.
"""

import contextlib
import getpass
import os
import stat
from collections.abc import Mapping
from pathlib import Path

from orchestrator.guard import overlay
from orchestrator.guard.mounts import nearest
from orchestrator.guard.plan import Plan
from orchestrator.guard.view import View

IN_HOME = (".cache", ".keras", ".triton", ".nv", "tensorflow_datasets", "nltk_data")
DOWNLOAD_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE"),
    *("SENTENCE_TRANSFORMERS_HOME", "TIKTOKEN_CACHE_DIR", "TFDS_DATA_DIR", "TORCH_HOME", "KERAS_HOME"),
)
COMPILER_VARIABLES = ("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
VARIABLES = (*DOWNLOAD_VARIABLES, *COMPILER_VARIABLES)
COMPILED, DOWNLOADED = "compiled", "downloaded"


def prepare(plan: Plan) -> None:
    """Choose where each cache's writes go, record that in the plan, and set the environment variables to match."""
    _prepare_compiler_caches(plan)
    _prepare_download_caches(plan)


def _prepare_compiler_caches(plan: Plan) -> None:
    """Plan an overlay on each compiler's cache folder, or else point the compiler at an empty folder."""
    for name, default in _compilers_defaults(plan).items():
        folder = Path(os.environ.get(name) or default).resolve()
        if nearest(folder, plan.writable):
            continue
        if folder.is_dir() and _takes_overlay(folder, plan):
            os.environ[name] = str(folder)
            plan.overlaid_caches[folder] = plan.cache_layer / COMPILED / overlay.layer_name(folder)
        else:  # A compiler rewrites its files from native code, which a view would refuse. So it starts cold.
            os.environ[name] = str(plan.cache_layer / COMPILED / name.lower())
            Path(os.environ[name]).mkdir(parents=True, exist_ok=True)


def _prepare_download_caches(plan: Plan) -> None:
    """Plan an overlay on each download cache, or else point its environment variable into a `View`."""
    home = Path.home()
    caches = [(home / name, "HOME") for name in IN_HOME]
    caches += [(Path(os.environ[name]), name) for name in DOWNLOAD_VARIABLES if os.environ.get(name)]
    view = View(plan.cache_layer)
    variables = {}
    for folder, variable in caches:
        real = folder.resolve()
        if nearest(real, plan.writable):
            continue
        if _takes_overlay(real, plan):
            plan.overlaid_caches.setdefault(real, plan.cache_layer / DOWNLOADED / overlay.layer_name(real))
        else:
            plan.viewed_caches.append(folder)
            with view.locked():
                view.open_up(folder, create=True)
            variables[variable] = str(view.twin(home if variable == "HOME" else folder))
    os.environ.update(variables)


def absolute(env: Mapping[str, str], cwd: Path) -> dict[str, str]:
    """Return the cache variables that `env` sets, with relative paths resolved against `cwd`."""
    return {name: os.path.normpath(cwd / Path(env[name]).expanduser()) for name in VARIABLES if env.get(name)}


def keep_only_downloads(cache_layer: Path, training_since: float) -> None:
    """Delete from the cache layer the files written after `training_since`, and undo the trial's deletions.

    The next trial would otherwise resume from those files. Compiler caches are left alone, since any step can compile.
    """
    view = View(cache_layer)
    for top in (cache_layer / DOWNLOADED, view.root):
        if not top.is_symlink():
            for folder in top.glob("*"):
                _undo(folder, training_since, view)


def _undo(path: Path, since: float, view: View) -> None:
    """Remove, at and below `path` in a cache's layer, files newer than `since`, whiteouts and empty folders."""
    with contextlib.suppress(OSError):
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode):
            if status.st_ctime > since or stat.S_ISCHR(status.st_mode):  # An overlay marks a removal with a device.
                path.unlink()
            return
        for inner in list(path.iterdir()):
            _undo(inner, since, view)
        if path.is_relative_to(view.root) and view.original(path).is_dir():
            view.restore_links(path)
            return
        for name in os.listxattr(path):
            if name.endswith(".overlay.opaque"):  # The folder was removed and made again.
                os.removexattr(path, name)
        path.rmdir()  # Only if it is empty.


def _takes_overlay(folder: Path, plan: Plan) -> bool:
    if not overlay.can_overlay(folder, plan):
        return False
    return overlay.can_copy_up(next(step for step in (folder, *folder.parents) if step.exists()))


def _compilers_defaults(plan: Plan) -> dict[str, Path]:
    """Return the folder that each compiler uses when its variable is not set."""
    home = Path.home()
    user = str(os.getuid())
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        user = getpass.getuser()
    folders = (
        Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "torch_extensions"),
        Path(plan.users_temporary_folder or "/tmp", f"torchinductor_{user}"),
        Path(os.environ.get("TRITON_HOME") or home, ".triton/cache"),
        home / ".nv/ComputeCache",
    )
    return dict(zip(COMPILER_VARIABLES, folders, strict=True))
