"""A script's command line, and its `{name}` placeholders. It is split first and filled in after: no shell sees it."""

import json
import re
import shlex
from dataclasses import fields
from pathlib import Path

from orchestrator.spec.launch import plain_launch
from orchestrator.spec.point import GROUPS, Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.values import SweepError

PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
POINT_KEYS = tuple(field.name for field in fields(Point) if field.name in Sweep.model_fields)
"""The keys of a sweep that a point has a value for."""


def script_words(line: str) -> list[str]:
    """Split the line as a shell would, joining lines that end in a backslash."""
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", line))
    except ValueError as error:
        raise SweepError(f"script: {str(error).lower()}. Quote it as a shell would.", "script") from None


def script_argv(line: str, point: Point) -> list[str]:
    """Return the line's words with the point's values in their placeholders. Other braces are left as they are."""
    values = {key: getattr(point, key) for key in POINT_KEYS if key not in GROUPS}
    values["gpus"] = point.workers
    for group in GROUPS:
        for name, value in getattr(point, group).items():
            values[f"{group}.{name}"] = value
    values |= point.params  # A param also goes by its bare name.

    def fill(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        if name not in values:
            return placeholder[0]
        value = values[name]
        return value if isinstance(value, str) else json.dumps(value)

    return [PLACEHOLDER.sub(fill, word) for word in script_words(line)]


def script_file(line: str, base_dir: Path) -> str | None:
    """Return the Python file that the line runs, or None if it runs a module, a shell script or a placeholder."""
    name = _first_python_file(script_words(line), base_dir)
    if not name or PLACEHOLDER.search(name):
        return None
    return name


def _first_python_file(words: list[str], base_dir: Path) -> str | None:
    launch = plain_launch(words, base_dir)
    if launch:
        return None if launch.argv[0] == "-m" else launch.argv[0]
    # Behind a launcher, the first word that names a program decides.
    for word in words:
        if re.fullmatch(r"[^=\s]+\.(py|sh)|-m|--module", word):
            return word if word.endswith(".py") else None
    return None
