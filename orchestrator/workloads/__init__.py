"""The built-in jobs, each written in both frameworks against the public contract."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.frameworks import FRAMEWORKS
from orchestrator.job import Context
from orchestrator.workloads.params import Settings, check_param, check_whole

_FEED = {"feed": "pipeline", "loader_workers": 0}
_IMAGES = _FEED | {"data": None, "image_size": 32, "classes": 10, "multi_label": False, "augment": 0}


@dataclass(frozen=True)
class Workload:
    """What the driver knows of a built-in without importing a framework."""

    size_meaning: str
    model_size: int | None
    batch_per_worker: int
    params: dict[str, Any] = field(default_factory=dict)
    """Every param that it takes, with its default."""
    depths: tuple[int, ...] = ()
    """The only depths that it has, where not every number will do."""


WORKLOADS = {
    "polynomial": Workload("number of coefficients", model_size=3, batch_per_worker=1_000_000, params=_FEED),
    "mlp": Workload(
        "width of the hidden layers",
        model_size=256,
        batch_per_worker=32,
        params=_FEED | {"depth": 2, "features": 256, "classes": 10, "data": None, "label": None},
    ),
    "cnn": Workload(
        "channels of the first layer",
        model_size=8,
        batch_per_worker=32,
        params=_IMAGES | {"image_size": 28, "depth": 2},
    ),
    "alexnet": Workload("channels of the first layer", model_size=32, batch_per_worker=16, params=_IMAGES),
    "resnet": Workload(
        "channels of the first layer",
        model_size=8,
        batch_per_worker=16,
        params=_IMAGES | {"depth": 18},
        depths=(10, 18, 34, 50, 101, 152),
    ),
    "transformer": Workload(
        "width of the embeddings",
        model_size=64,
        batch_per_worker=8,
        params=_FEED | {"depth": 2, "sequence_length": 64, "vocabulary": 1024},
    ),
}


HF = Workload("number of layers", model_size=None, batch_per_worker=1, params={"seq_len": None})
HF_JOB = "orchestrator.workloads.hf_job:build"


def hf_source(name: str) -> str | None:
    """Return the config's path or the model's name in a workload `hf:...`, and None for any other workload."""
    if not name.startswith("hf:"):
        return None
    return name.removeprefix("hf:").strip() or None


def hf_config(name: str, base_dir: Path) -> Path | None:
    """Return the config file of a workload `hf:...`, and None for a model on the hub or any other workload."""
    source = hf_source(name)
    if not source:
        return None
    path = base_dir / Path(source).expanduser()
    if source.endswith(".json") or os.path.isfile(path):  # noqa: PTH113 (`is_file` raises for a name that is too long)
        return path
    if source.startswith((".", "/", "~")) or os.path.isdir(path):  # noqa: PTH112
        return path / "config.json"
    return None


def built_in(name: str) -> Workload | None:
    """Return the description of a built-in or `hf:` workload, and None for the user's own job."""
    return HF if hf_source(name) else WORKLOADS.get(name)


def read_hf_config(path: Path) -> dict[str, Any]:
    """Read a Transformers `config.json` without importing Transformers, or raise InputError."""
    try:
        keys = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Paths start at the sweep file's folder.") from None
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}.") from None
    if not isinstance(keys, dict) or not isinstance(keys.get("model_type"), str):
        raise InputError(f"{path} has no model_type, so it is not a Transformers config.")
    return keys


def reference(name: str, framework: str) -> str:
    """Return the `module:function` that builds a built-in in the framework of this name."""
    return f"{FRAMEWORKS[framework].workloads}:{name}"


def check(name: str, model_size: Any, params: Mapping[str, Any], base_dir: Path) -> None:
    """Raise InputError for a size, param or data that the built-in can't use. Takes one value of each."""
    _check_values(name, model_size, params, base_dir)
    config = hf_config(name, base_dir)
    if config:
        read_hf_config(config)
    if params.get("data") is None:
        return
    # Imported here, since NumPy would slow every command's start.
    from orchestrator.workloads.columns import read_columns
    from orchestrator.workloads.images import list_folder
    from orchestrator.workloads.training_table import read_table

    path = Path(base_dir) / Path(params["data"]).expanduser()
    if _reads_images(name):
        list_folder(path, params.get("classes"), WORKLOADS[name].params["classes"])
    elif "label" in params:
        read_table(path, params["label"])
    else:  # The caller may be checking one param at a time, so the last column need not be the label.
        read_columns(path)


def settings_for(name: str, ctx: Context) -> Settings:
    """Check what a trial asks of a built-in, and fill in the defaults."""
    _check_values(name, ctx.model_size, ctx.params, Path.cwd())
    workload = WORKLOADS[name]
    size = ctx.model_size or workload.model_size or 0
    params = workload.params | ctx.params
    return Settings(size=size, **params)


def _reads_images(name: str) -> bool:
    return "image_size" in WORKLOADS[name].params


def _check_values(name: str, model_size: Any, params: Mapping[str, Any], base_dir: Path) -> None:
    """Check a built-in's size and params, without reading its data."""
    workload = built_in(name) or WORKLOADS[name]
    if model_size is not None:
        check_whole(f"model_size, the {workload.size_meaning} in {name},", model_size, least=1)
    for param, value in params.items():
        if param not in workload.params:
            raise InputError(f"{name} has no param {param!r}. It has {', '.join(sorted(workload.params))}.")
        check_param(param, value)
    if workload.depths and "depth" in params and params["depth"] not in workload.depths:
        raise InputError(f"{name} has no depth {params['depth']}. Use {', '.join(map(str, workload.depths))}.")
    if params.get("data") is not None:
        _check_path(name, params, base_dir)


def _check_path(name: str, params: Mapping[str, Any], base_dir: Path) -> None:
    """Check that `params.data` exists, and suits the built-in and its other params."""
    path = Path(base_dir) / Path(params["data"]).expanduser()
    if not path.exists():
        raise InputError(f"params.data: there is no {path}. A relative path starts at the sweep file's folder.")
    if _reads_images(name):
        if not path.is_dir():
            raise InputError(f"params.data: {path} is a file. {name} reads a folder of images, a subfolder a class.")
        return
    for param in ("features", "classes"):
        if param in params:
            raise InputError(f"params.{param} shapes synthetic data, but here {path.name} decides it. Remove it.")
