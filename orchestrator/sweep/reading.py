"""From a file, a mapping or a Sweep, with `--set` laid over it, to a checked Sweep."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.decoding import decode
from orchestrator.errors import InputError
from orchestrator.secrets import WITHHELD, remember
from orchestrator.sweep import yaml_text
from orchestrator.sweep.checks import resolve
from orchestrator.sweep.model import ORIGIN_COMMENT, Sweep
from orchestrator.sweep.overrides import apply_override
from orchestrator.sweep.values import SWITCHES, Key, SweepError, suggestion

MAX_BYTES = 1_000_000

log = logging.getLogger(__name__)


def read_sweep(
    source: str | os.PathLike[str] | Mapping[str, Any] | Sweep, overrides: Sequence[str] = (), *, remote: bool = False
) -> Sweep:
    """`overrides` are KEY=VALUE. A mistake is an InputError that names its file and line, or its flag."""
    places: dict[Key, str] = {}
    if isinstance(source, Sweep):
        keys = source.model_dump(exclude_unset=True) | {"base_dir": source.base_dir}
    elif isinstance(source, Mapping):
        keys = {str(key): value for key, value in source.items()}
    elif isinstance(source, str | os.PathLike):
        keys, places = _read_file(Path(source).expanduser())
    else:
        raise InputError(f"A sweep is a file's path, a dict or a Sweep, not a {type(source).__name__}.")
    for override in overrides:
        key = apply_override(keys, override)
        places = {known: place for known, place in places.items() if known[: len(key)] != key}
        places[key] = "command line"
    if not keys.get("script") and isinstance(keys.get("params"), dict):
        keys["params"] = _settled(keys["params"])

    try:
        sweep = Sweep(**keys)
        name = sweep.name if keys.get("name") else _name_from_job(sweep)
        sweep = resolve(sweep.model_copy(update={"name": name, "base_dir": sweep.base_dir.absolute()}), remote=remote)
    except SweepError as error:
        prefixes = (error.key[:length] for length in range(len(error.key), -1, -1))
        place = next((places[prefix] for prefix in prefixes if prefix in places), "sweep")
        raise InputError(f"{place}: {error}") from None
    if WITHHELD.search(json.dumps(sweep.keys_given())):
        log.warning("This sweep was saved without its secrets. Give each <secret-...> value again, with --set.")
    remember("", sweep.keys_given())
    return sweep


def _read_file(path: Path) -> tuple[dict[str, Any], dict[Key, str]]:
    text = _read_text(path)
    try:
        keys, lines = yaml_text.parse(text)
    except yaml_text.YamlError as error:
        raise InputError(f"{path}, line {error.line}: {error}") from None
    if not isinstance(keys, dict):
        found = "is empty" if keys is None else "holds no `key: value` lines"
        raise InputError(f"{path}, line 1: the file {found}. Start with `workload: mlp`, or run `orchestrator init`.")
    places = {key: f"{path}, line {line}" for key, line in lines.items()} | {(): f"{path}, line 1"}
    if "base_dir" in keys:
        raise InputError(f"{places['base_dir',]}: unknown key 'base_dir'. Paths are relative to the file.")
    return keys | {"name": keys.get("name") or path.stem[:50], "base_dir": _base_dir(path, text)}, places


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
    """The file's folder; but the copy in a results folder has no job beside it, and says where that was."""
    folder = Path(os.path.abspath(path.parent))  # noqa: PTH100 (`resolve` would follow links)
    origin = re.match(rf'{ORIGIN_COMMENT}("[^\n]*")\n', text)
    if not origin or any(folder.glob("*.py")):
        return folder
    try:
        first_folder = Path(json.loads(origin[1]))
        return first_folder if first_folder.is_dir() else folder
    except (ValueError, OSError):
        return folder


def _settled(value: Any) -> Any:
    """`[on, off]` are truth values, since a job would take the text "off" for true. `[off, fast]` are words."""
    if isinstance(value, yaml_text.Switch):
        return SWITCHES[value.lower()]
    if isinstance(value, dict):
        return {name: _settled(item) for name, item in value.items()}
    if isinstance(value, list) and not any(type(item) is str for item in value):
        return [_settled(item) for item in value]
    return value


def _name_from_job(sweep: Sweep) -> str:
    files = re.findall(r"([\w-]+)\.py\b", sweep.script or sweep.workload[0])
    return (files[0] if files else "script" if sweep.script else re.sub(r"\W+", "-", sweep.workload[0]))[:50]
