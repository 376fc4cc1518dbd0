"""Sends Python's file calls and the frameworks' save calls to where `Paths` says.

The kernel would refuse a write that no overlay takes, and the script would fail at its first checkpoint.
"""

import builtins
import errno
import functools
import io
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.entry_points import MAKE_FOLDER, Layer
from orchestrator.guard.paths import Paths
from orchestrator.patching import around, is_patched, on_import

Redirect = Callable[[str], str]

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# Module, function, and the position and name of its path. These write from native code, or delete old checkpoints.
_SAVES = [
    ("torch", "save", 1, "f"),
    ("torch.jit", "save", 1, "f"),
    ("torch.jit", "RecursiveScriptModule.save", 1, "f"),
    ("torch.onnx", "export", 2, "f"),
    ("torch.distributed.checkpoint.filesystem", "FileSystemWriter.__init__", 1, "path"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained", 1, "save_directory"),
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase.save_pretrained", 1, "save_directory"),
    ("transformers.trainer", "Trainer.save_model", 1, "output_dir"),
    ("transformers.training_args", "TrainingArguments.__init__", 1, "output_dir"),
    ("accelerate.accelerator", "Accelerator.save_state", 1, "output_dir"),
    ("accelerate.accelerator", "Accelerator.save_model", 2, "save_directory"),
    ("keras", "Model.save", 1, "filepath"),
    ("keras", "Model.save_weights", 1, "filepath"),
    ("keras", "saving.save_model", 1, "filepath"),
    ("keras", "models.save_model", 1, "filepath"),
    ("keras", "Model.export", 1, "filepath"),
    ("keras", "callbacks.BackupAndRestore.__init__", 1, "backup_dir"),
    ("tf_keras", "Model.save", 1, "filepath"),
    ("tf_keras", "Model.save_weights", 1, "filepath"),
    ("tf_keras", "callbacks.BackupAndRestore.__init__", 1, "backup_dir"),
    ("tensorflow", "saved_model.save", 1, "export_dir"),
    ("tensorflow", "summary.create_file_writer", 0, "logdir"),
    ("tensorflow", "train.Checkpoint.save", 1, "file_prefix"),
    ("tensorflow", "train.Checkpoint.write", 1, "file_prefix"),
    ("tensorflow", "train.CheckpointManager.__init__", 2, "directory"),
    *(
        (f"{package}.plugins.io.torch_io", f"TorchCheckpointIO.{method}", position, "path")
        for package in ("lightning.fabric", "lightning_fabric")
        for method, position in (("save_checkpoint", 2), ("remove_checkpoint", 1))
    ),
]
_inside = threading.local()


def install(paths: Paths) -> None:
    """Patch every function that takes a path, in this process, so that it uses the path that `paths` gives."""
    _patch_standard_library(paths)
    _patch_libraries_on_import(paths)


def _patch_standard_library(paths: Paths) -> None:
    around(builtins, "open", _opening(paths, 0, "file"))
    io.open = builtins.open
    around(os, "open", functools.partial(_os_open, paths))
    for name in ("stat", "access", "listdir", "scandir"):
        around(os, name, _redirecting(paths.to_read, 0, "path"))
    for name in ("remove", "unlink"):
        around(os, name, _redirecting(paths.to_name, 0, "path"))
    for name in ("chdir", "rmdir", "truncate", "chmod", "chown", "utime"):
        around(os, name, _redirecting(paths.to_write, 0, "path"))
    MAKE_FOLDER.intercept(Layer.GUARD, _redirecting(paths.to_name, 0, "path"))
    for name in ("rename", "replace"):
        around(os, name, functools.partial(_rename, paths))
    for name in ("symlink", "link"):
        around(os, name, _redirecting(paths.to_name, 1, "dst"))
    around(shutil, "rmtree", _redirecting(paths.to_write, 0, "path"))


def _patch_libraries_on_import(paths: Paths) -> None:
    """Patch the libraries that write from native code, or that keep the original `open` under a name of their own."""

    def to_database(path: str) -> str:
        is_no_plain_path = ":" in path  # As in `:memory:` and `file:` URIs.
        return path if is_no_plain_path else paths.to_write(path)

    _hook("tarfile", "bltn_open", _opening(paths, 0, "file"))
    _hook("bz2", "_builtin_open", _opening(paths, 0, "file"))
    _hook("h5py", "File.__init__", _opening(paths, 1, "name"))
    _hook("tensorflow", "io.gfile.GFile.__init__", _opening(paths, 1, "name"))
    for function in ("makedirs", "remove", "rmtree"):
        _hook("tensorflow", f"io.gfile.{function}", _redirecting(paths.to_name, 0, "path"))
    _hook("sqlite3", "connect", _redirecting(to_database, 0, "database"))
    for module, function, position, name in _SAVES:
        _hook(module, function, _redirecting(paths.to_save, position, name))


def _redirect_for_mode(paths: Paths, mode: str) -> Redirect:
    """Return the method of `paths` that redirects a file opened in this mode, such as "rb" or "w"."""
    if "w" in mode:  # The file is emptied, so it need not be copied first.
        return functools.partial(paths.to_write, keep=False)
    return paths.to_write if set(mode) & set("ax+") else paths.to_read


def _opening(paths: Paths, position: int, name: str) -> Callable[..., Any]:
    """Return a hook for a function like `open`, whose path has this position and name, and is followed by a mode."""

    def hook(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode")
        redirect = _redirect_for_mode(paths, str(mode or "r"))
        return _redirecting(redirect, position, name)(original, *args, **kwargs)

    return hook


def _os_open(paths: Paths, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    if not flags & _WRITE_FLAGS:
        mode = "r"
    elif flags & os.O_TRUNC:
        mode = "w"
    else:
        mode = "a"
    return _redirecting(_redirect_for_mode(paths, mode), 0, "path")(original, path, flags, *args, **kwargs)


def _rename(paths: Paths, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    """Call `os.rename` or `os.replace` on the redirected paths. Copy and delete a file that crosses devices."""
    if any(kwargs.values()):  # The paths start at folders that are already open.
        original(src, dst, **kwargs)
        return
    source = _redirected(paths.to_name, src)
    target = _redirected(paths.to_name, dst)
    try:
        original(source, target)
    except OSError as error:
        # For the script the two may be on one disk, and here in two layers.
        if error.errno != errno.EXDEV or not Path(os.fsdecode(source)).is_file():
            raise
        Path(os.fsdecode(target)).unlink(missing_ok=True)
        shutil.copy2(source, target)
        Path(os.fsdecode(source)).unlink()


def _redirected(redirect: Redirect, path: Any) -> Any:
    """Return the redirected path, of the type that it was given in.

    A descriptor or a file object is returned as it is, and so is a path in a call that `redirect` itself makes.
    """
    if not isinstance(path, str | bytes | os.PathLike) or not path or getattr(_inside, "view", False):
        return path
    _inside.view = True
    try:
        text = os.fsdecode(path)
        twin = redirect(text)
    finally:
        _inside.view = False
    if twin == text:
        return path
    if isinstance(path, bytes):
        return os.fsencode(twin)
    return Path(twin) if isinstance(path, Path) else twin


def _redirecting(redirect: Redirect, position: int, name: str) -> Callable[..., Any]:
    """Return a hook that redirects one argument of a call, whether that is given by its position or by its name."""

    def hook(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(value is not None for key, value in kwargs.items() if key.endswith("dir_fd")):
            return original(*args, **kwargs)
        arguments = list(args)
        if position < len(arguments):
            arguments[position] = _redirected(redirect, arguments[position])
        elif name in kwargs:
            kwargs[name] = _redirected(redirect, kwargs[name])
        return original(*arguments, **kwargs)

    return hook


def _hook(module: str, function: str, hook: Callable[..., Any]) -> None:
    """Wrap a module's function, which may be a dotted name, with `hook` once the module is imported."""

    def patch(owner: Any) -> None:
        *parents, name = function.split(".")
        for parent in parents:
            owner = getattr(owner, parent, None)
        # Not every version has each, and a module that is imported late copies the `open` that is hooked already.
        if hasattr(owner, name) and not is_patched(getattr(owner, name)):
            around(owner, name, hook)

    on_import(module, patch)
