"""A script's command line, and its `{name}` placeholders. It is split first and filled in after: no shell sees it."""

import json
import re
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from orchestrator.spec.point import GROUPS, Point
from orchestrator.sweep.job_source import missing_file
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.values import SweepError, suggestion

_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
_POINT_KEYS = tuple(field.name for field in fields(Point) if field.name in Sweep.model_fields)
_SHELL_WORDS = ("|", "||", "&&", "&", ">", ">>", "<", "2>&1")
_PYTHON = re.compile(r"python[\d.]*")
_PYTHON_FLAGS = ("-u", "-B", "-O", "-OO", "-s", "-q")
_LAUNCHERS = (
    ("torchrun",),
    ("-m", "torch.distributed.run"),
    ("-m", "torch.distributed.launch"),
    ("accelerate", "launch"),
)
# The launchers' flags that take no value.
_LAUNCHER_SWITCHES = (
    "-m",
    "--module",
    "--standalone",
    "--run-path",
    "--use-env",
    "--multi-gpu",
    "--cpu",
    "--same-network",
    "-q",
    "--quiet",
    "--debug",
)
_LAUNCHER_SETTINGS = (
    "--config-file",
    "--mixed-precision",
    "--use-fsdp",
    "--use-deepspeed",
    "--gradient-acc",
    "--dynamo",
)
_OTHER_PROGRAMS = (
    "bash",
    "sh",
    "srun",
    "sbatch",
    "mpirun",
    "mpiexec",
    "deepspeed",
    "horovodrun",
    "uv",
    "poetry",
    "ray",
)


def script_argv(line: str, point: Point) -> list[str]:
    """What would follow `python`, with the point's values in its placeholders. Other braces stay."""
    values = {key: getattr(point, key) for key in _POINT_KEYS if key not in GROUPS} | {"gpus": point.workers}
    for group in GROUPS:
        values |= {f"{group}.{name}": value for name, value in getattr(point, group).items()}
    values |= point.params

    def fill(match: re.Match[str]) -> str:
        return _as_text(values[match[1]]) if match[1] in values else match[0]

    return [_PLACEHOLDER.sub(fill, word) for word in script_words(line)]


def script_words(line: str) -> list[str]:
    """`[file, ...]` or `["-m", module, ...]`. A launcher in front is dropped, since each trial does its work."""
    words = _split(line)
    if words and (setting := re.fullmatch(r"(\w+)=(.*)", words[0])):
        raise SweepError(
            f"script: no shell runs this line. Set {setting[1]} under env, or with --set env.{words[0]}.", "script"
        )
    if words and _PYTHON.fullmatch(Path(words[0]).name):
        words = words[1:]
        while words and words[0] in _PYTHON_FLAGS:
            words = words[1:]
    for launcher in _LAUNCHERS:
        if words and (Path(words[0]).name, *words[1 : len(launcher)]) == launcher:
            words = _after_launcher(words[len(launcher) :])
            break
    if words[:1] == ["-m"] and len(words) > 1:
        return words
    if not words or words[0].startswith("-") or words[0] in _OTHER_PROGRAMS or words[0].endswith((".sh", ".ipynb")):
        raise SweepError(
            f"script: {line!r} does not start with a Python script. Give the part that Python runs, "
            "such as `train.py --lr 0.1` or `-m package.module`: each trial starts the processes itself.",
            "script",
        )
    return words


def _after_launcher(words: list[str]) -> list[str]:
    module = False
    while words and words[0].startswith("-"):
        flag = words[0].replace("_", "-")
        if flag == "--no-python":
            return []
        if flag.startswith(_LAUNCHER_SETTINGS):
            raise SweepError(
                f"script: the launcher's {words[0]} changes the training, and a trial runs no launcher. Remove it, "
                "and set the variables that it stands for under env, such as ACCELERATE_MIXED_PRECISION.",
                "script",
            )
        module |= flag in ("-m", "--module")
        words = words[1 if "=" in flag or flag in _LAUNCHER_SWITCHES else 2 :]
    return ["-m", *words] if module else words


def script_file(line: str) -> str | None:
    """The Python file that the line runs, unless it runs a module or a placeholder picks the file."""
    first = script_words(line)[0]
    return None if first == "-m" or _PLACEHOLDER.search(first) else first


def check_script(sweep: Sweep) -> None:
    """Refuse a missing script, and a swept value that would never reach it."""
    line = sweep.script or ""
    if shell_word := next((word for word in _split(line) if word in _SHELL_WORDS and f" {word} " in f"{line} "), None):
        raise SweepError(f"script: no shell runs this line, so {shell_word} would be an argument. Remove it.", "script")
    file = script_file(line)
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


def _split(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", line))
    except ValueError as error:
        raise SweepError(f"script: {str(error).lower()}. Quote it as a shell would.", "script") from None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
