"""Reads a sweep from a file or from Python, applies `--set`, and checks the result."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.decoding import decode
from orchestrator.errors import InputError
from orchestrator.secrets import WITHHELD, remember
from orchestrator.sweep import yaml_text
from orchestrator.sweep.checks import resolve
from orchestrator.sweep.model import ORIGIN_COMMENT, Sweep
from orchestrator.sweep.overrides import apply_override
from orchestrator.sweep.script_checks import describe_notebook
from orchestrator.sweep.values import SWITCHES, Key, SweepError, suggestion

MAX_BYTES = 1_000_000

log = logging.getLogger(__name__)


class _Given(NamedTuple):
    """The keys of a sweep before they are checked."""

    keys: dict[str, Any]
    places: dict[Key, str]
    """Where each key was given, such as `sweep.yaml, line 3`. The empty key stands for the whole sweep."""

    def place_of(self, key: Key) -> str:
        """Say where the key was given, or else the nearest key that encloses it."""
        while key and key not in self.places:
            key = key[:-1]
        return self.places.get(key, "sweep")

    def override(self, override: str) -> None:
        """Apply one `--set KEY=VALUE`, and record the command line as where that key and those under it were given."""
        key = apply_override(self.keys, override)
        for replaced in list(self.places):
            if replaced[: len(key)] == key:
                del self.places[replaced]
        self.places[key] = "command line"


def read_sweep(
    source: str | os.PathLike[str] | Mapping[str, Any] | Sweep, overrides: Sequence[str] = (), *, remote: bool = False
) -> Sweep:
    """Read and check a sweep, with each KEY=VALUE of `overrides` applied.

    A mistake raises an InputError that names its file and line, or the command line.
    """
    given = _read_source(source)
    for override in overrides:
        given.override(override)
    keys = given.keys
    # A script gets `on` and `off` as they were typed.
    if not keys.get("script") and isinstance(keys.get("params"), dict):
        keys["params"] = _resolve_switches(keys["params"])

    try:
        sweep = Sweep(**keys)
        name = sweep.name if keys.get("name") else _default_name(sweep)
        sweep = sweep.model_copy(update={"name": name, "base_dir": sweep.base_dir.absolute()})
        sweep = resolve(sweep, remote=remote)
    except SweepError as error:
        raise InputError(f"{given.place_of(error.key)}: {error}") from None

    if WITHHELD.search(json.dumps(sweep.keys_given())):
        log.warning("This sweep was saved without its secrets. Give each <secret-...> value again, with --set.")
    remember("", sweep.keys_given())
    return sweep


def _read_source(source: object) -> _Given:
    if isinstance(source, Sweep):
        return _Given(source.model_dump(exclude_unset=True) | {"base_dir": source.base_dir}, {})
    if isinstance(source, Mapping):
        return _Given({str(key): value for key, value in source.items()}, {})
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser())
    raise InputError(f"A sweep is a file's path, a dict or a Sweep, not a {type(source).__name__}.")


def _read_file(path: Path) -> _Given:
    if path.suffix == ".ipynb":
        raise InputError(describe_notebook(str(path)))
    text = _read_text(path)
    try:
        keys, lines = yaml_text.parse(text)
    except yaml_text.YamlError as error:
        raise InputError(f"{path}, line {error.line}: {error}") from None
    if not isinstance(keys, dict):
        problem = "is empty" if keys is None else "holds no `key: value` lines"
        raise InputError(f"{path}, line 1: the file {problem}. Start with `workload: mlp`, or run `orchestrator init`.")
    places = {key: f"{path}, line {line}" for key, line in lines.items()}
    places[()] = f"{path}, line 1"
    if "base_dir" in keys:
        raise InputError(f"{places['base_dir',]}: unknown key 'base_dir'. Paths are relative to the file.")
    keys["name"] = keys.get("name") or path.stem[:50]
    keys["base_dir"] = _base_dir(path, text)
    return _Given(keys, places)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        neighbours = sorted(file.name for file in path.parent.glob("*.y*ml"))[:20]
        advice = suggestion(path.name, neighbours) if neighbours else "`orchestrator init` writes one to start from."
        raise InputError(f"{path}: no such sweep file. {advice}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Give the path of a sweep file.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: over 1 MB, which is too large for a sweep file. Is it the right file?")
    text = decode(data)
    if text is None:
        raise InputError(f"{path}: this is not a text file. Save the sweep as UTF-8 text.")
    text = re.sub(r"\r\n?", "\n", text)
    # Text pasted from a web page brings its code fence, and no-break spaces, which YAML takes for letters.
    return re.sub(r"(?m)^```\w*$", "", text).replace("\xa0", " ")


def _base_dir(path: Path, text: str) -> Path:
    """Return the folder that the sweep's paths are relative to, which is usually the file's own.

    The copy of a sweep in a results folder has no job beside it, so its first line says where the original was.
    """
    folder = Path(os.path.abspath(path.parent))  # noqa: PTH100 (`resolve` would follow links)
    origin = re.match(rf'{ORIGIN_COMMENT}("[^\n]*")\n', text)
    if not origin or any(folder.glob("*.py")):
        return folder
    try:
        original_folder = Path(json.loads(origin[1]))
        return original_folder if original_folder.is_dir() else folder
    except (ValueError, OSError):
        return folder


def _resolve_switches(value: Any) -> Any:
    """Turn unquoted yes, no, on and off into truth values, since a job would take the text "off" for true.

    In a list that also holds other words, such as `[off, fast]`, they stay words.
    """
    if isinstance(value, yaml_text.Switch):
        return SWITCHES[value.lower()]
    if isinstance(value, dict):
        return {name: _resolve_switches(item) for name, item in value.items()}
    if isinstance(value, list) and not any(type(item) is str for item in value):
        return [_resolve_switches(item) for item in value]
    return value


def _default_name(sweep: Sweep) -> str:
    """Name a sweep that has no file after the Python file that it runs, or else after its first workload."""
    target = sweep.script or sweep.workload[0]
    python_file = re.search(r"([\w-]+)\.py\b", target)
    if python_file:
        return python_file[1][:50]
    if sweep.script:
        return "script"
    return re.sub(r"\W+", "-", target)[:50]
