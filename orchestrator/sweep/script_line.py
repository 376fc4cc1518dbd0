"""A script's command line, and its `{name}` placeholders. It is split first and filled in after: no shell sees it."""

import json
import re
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from orchestrator.spec.launch import REMOTE_STARTERS, plain_launch, without_variables
from orchestrator.spec.point import GROUPS, Point
from orchestrator.sweep.job_source import missing_file
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.values import SweepError, quoted, suggestion

_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
_POINT_KEYS = tuple(field.name for field in fields(Point) if field.name in Sweep.model_fields)
_SHELL_WORDS = ("|", "||", "&&", "&", ">", ">>", "<", "2>&1")


def script_argv(line: str, point: Point) -> list[str]:
    """The line's words, with the point's values in its placeholders. Other braces stay."""
    values = {key: getattr(point, key) for key in _POINT_KEYS if key not in GROUPS} | {"gpus": point.workers}
    for group in GROUPS:
        values |= {f"{group}.{name}": value for name, value in getattr(point, group).items()}
    values |= point.params

    def fill(match: re.Match[str]) -> str:
        return _as_text(values[match[1]]) if match[1] in values else match[0]

    return [_PLACEHOLDER.sub(fill, word) for word in script_words(line)]


def script_file(line: str, base_dir: Path) -> str | None:
    """The Python file that the line names first, unless a placeholder picks it or a shell script gets it."""
    words = script_words(line)
    if launch := plain_launch(words, base_dir):
        first = None if launch.argv[0] == "-m" else launch.argv[0]
    else:
        names = (word for word in words if re.fullmatch(r"[^=\s]+\.(py|sh)|-m|--module", word))
        first = name if (name := next(names, "")).endswith(".py") else None
    return None if not first or _PLACEHOLDER.search(first) else first


def check_script(sweep: Sweep) -> None:
    """Refuse a missing script, and a swept value that would never reach it."""
    line = sweep.script or ""
    if shell_word := next(
        (word for word in script_words(line) if word in _SHELL_WORDS and f" {word} " in f"{line} "), None
    ):
        advice = "Remove it, or put the line in a shell script."
        raise SweepError(f"script: no shell runs this line, so {shell_word} would be an argument. {advice}", "script")
    program = Path("".join(without_variables(script_words(line))[1][:1])).name
    if not program or program in (*REMOTE_STARTERS, "ray") or program.endswith(".ipynb"):
        raise SweepError(
            f"script: {quoted(line)} starts no training on this machine, and each trial starts its own processes. Give "
            "the command that trains, such as `python train.py`, `torchrun train.py` or `bash train.sh`.",
            "script",
        )
    file = script_file(line, sweep.base_dir)
    if file and not (sweep.base_dir / Path(file).expanduser()).is_file():
        raise SweepError(f"script: {missing_file(file, sweep.base_dir)}", "script")

    used = set(_PLACEHOLDER.findall(" ".join(script_words(line))))
    if "model_size" in used and not sweep.model_size and "model_size" not in sweep.params:
        raise SweepError("script: {model_size} has no value. Give model_size.", "script")
    batch = not used.isdisjoint({"batch_per_worker", "global_batch"})
    if batch and not (sweep.batch_per_worker or sweep.global_batch):
        name = "batch_per_worker" if "batch_per_worker" in used else "global_batch"
        raise SweepError(f"script: {{{name}}} has no value. Give {name}, as in --set {name}=32,128.", "script")
    # One global batch is swept too, since each worker's share of it changes along the curve.
    unreached = {
        ("batch_per_worker",): len(sweep.batch_per_worker) > 1 and not batch,
        ("global_batch",): bool(sweep.global_batch) and not batch and "grad_accumulation" not in used,
        ("model_size",): len(sweep.model_size) > 1 and "model_size" not in used,
        ("grad_accumulation",): (len(sweep.grad_accumulation) > 1 or "auto" in sweep.grad_accumulation)
        and used.isdisjoint({"grad_accumulation", "global_batch"}),
        ("precision",): len(sweep.precision) > 1 and "precision" not in used,
    } | {
        ("params", name): len(values) > 1 and used.isdisjoint({name, f"params.{name}"})
        for name, values in sweep.params.items()
    }
    for key in (key for key, missed in unreached.items() if missed):
        name = "batch_per_worker" if key == ("global_batch",) else key[-1]
        strays = sorted(used - {*_POINT_KEYS, *sweep.params, "gpus"})
        typo = next((f"{{{s}}} names nothing. " for s in strays if suggestion(s, [name]).startswith("Did")), "")
        raise SweepError(
            f"{'.'.join(key)} is swept, but reaches no placeholder, so the script would never see it. "
            f"{typo}Put {{{name}}} in the script line, after the script's own flag.",
            *key,
        )


def script_words(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", line))
    except ValueError as error:
        raise SweepError(f"script: {str(error).lower()}. Quote it as a shell would.", "script") from None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
