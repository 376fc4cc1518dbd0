"""Checks of a sweep's `script` line: that it starts training, and that every swept value reaches it."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from orchestrator.spec.launch import BATCH_SUFFIXES, REMOTE_STARTERS, without_variables
from orchestrator.sweep.job_source import describe_missing_file
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.script_kind import uses_jax
from orchestrator.sweep.script_line import PLACEHOLDER, POINT_KEYS, script_file, script_words
from orchestrator.sweep.values import Key, SweepError, closest, quoted

_SHELL_OPERATORS = ("|", "||", "&&", "&", ">", ">>", "<", "2>&1")
_SUBMITTERS = ("sbatch", "qsub", "bsub")
_BATCH_KEYS = {"batch_per_worker", "global_batch"}


def check_script(sweep: Sweep) -> None:
    """Refuse a missing script, a placeholder with no value, and a swept value that would never reach the script."""
    line = sweep.script or ""
    _check_command(line, sweep.base_dir)
    placeholders = set(PLACEHOLDER.findall(" ".join(script_words(line))))
    _check_placeholders_have_values(sweep, placeholders)
    unreached = next(_unreached_keys(sweep, placeholders), None)
    if unreached:
        raise SweepError(_describe_unreached(unreached, sweep, placeholders), *unreached)


def _check_command(line: str, base_dir: Path) -> None:
    """Refuse a line that needs a shell, trains on another machine, or names a file that does not exist."""
    words = script_words(line)
    for word in words:
        # An operator in quotes is meant as an argument.
        if word in _SHELL_OPERATORS and f" {word} " in f"{line} ":
            raise SweepError(
                f"script: no shell runs this line, so {word} would be an argument. "
                "Remove it, or put the line in a shell script.",
                "script",
            )

    _, command = without_variables(words)
    program = Path(command[0]).name if command else ""
    _check_kind(line, command, base_dir)
    if program == "srun":
        raise SweepError(
            f"script: {quoted(line)} starts no training on this machine, and each trial starts its own processes. Give "
            "the command that trains, or record your real run: `srun orchestrator record --output DIR -- COMMAND`.",
            "script",
        )
    if not program or program in (*REMOTE_STARTERS, "ray"):
        raise SweepError(
            f"script: {quoted(line)} starts no training on this machine, and each trial starts its own processes. Give "
            "the command that trains, such as `python train.py`, `torchrun train.py` or `bash train.sh`.",
            "script",
        )

    file = script_file(line, base_dir)
    if file and not (base_dir / Path(file).expanduser()).is_file():
        raise SweepError(f"script: {describe_missing_file(file, base_dir)}", "script")


def _check_kind(line: str, command: list[str], base_dir: Path) -> None:
    """Refuse a notebook, a batch job and a JAX program, each with its own way forward."""
    first_file = next((word for word in command if word.endswith((".ipynb", ".py", ".sh"))), "")
    if first_file.endswith(".ipynb"):
        raise SweepError(f"script: {describe_notebook(first_file)}", "script")
    if _is_batch_job(command, base_dir):
        raise SweepError(
            f"script: {quoted(line)} is a batch job, and a sweep starts its own processes: give the command that "
            "trains, from inside an allocation, or put `orchestrator record --output DIR --` before that command.",
            "script",
        )
    if uses_jax(line, base_dir):
        raise SweepError(
            "script: it trains with JAX, and only PyTorch and TensorFlow can be swept: time it yourself on each "
            "device count, and give the logs or a table to `orchestrator analyze`.",
            "script",
        )


def describe_notebook(path: str) -> str:
    """Say that a notebook cannot be swept, and what to do instead."""
    export = shlex.join(["jupyter", "nbconvert", "--to", "script", path])
    return (
        f"{Path(path).name} is a notebook: export it with `{export}` and sweep the script, or train inside "
        "`with orchestrator.record(output=...):`."
    )


def _is_batch_job(command: list[str], base_dir: Path) -> bool:
    """Return whether a command submits a job to a scheduler, or runs a Slurm job's file that goes on to `srun`."""
    if command and Path(command[0]).name in _SUBMITTERS:
        return True
    for word in command[:2]:
        file = base_dir / word
        if word.endswith((".sh", *BATCH_SUFFIXES)) and file.is_file():
            text = file.read_text(errors="replace")
            return bool(re.search(r"^#SBATCH", text, re.MULTILINE) and re.search(r"^srun\b", text, re.MULTILINE))
    return False


def _check_placeholders_have_values(sweep: Sweep, placeholders: set[str]) -> None:
    if "model_size" in placeholders and not sweep.model_size and "model_size" not in sweep.params:
        raise SweepError("script: {model_size} has no value. Give model_size.", "script")
    if placeholders & _BATCH_KEYS and not (sweep.batch_per_worker or sweep.global_batch):
        name = "batch_per_worker" if "batch_per_worker" in placeholders else "global_batch"
        raise SweepError(f"script: {{{name}}} has no value. Give {name}, as in --set {name}=32,128.", "script")


def _unreached_keys(sweep: Sweep, placeholders: set[str]) -> Iterator[Key]:
    """Yield the swept keys that the script would never see, since its command line has no placeholder for them."""

    def lacks(*names: str) -> bool:
        return placeholders.isdisjoint(names)

    if len(sweep.batch_per_worker) > 1 and lacks(*_BATCH_KEYS):
        yield ("batch_per_worker",)
    # Even one global batch is swept, since each worker's share of it changes along the curve.
    if sweep.global_batch and lacks(*_BATCH_KEYS, "grad_accumulation"):
        yield ("global_batch",)
    if len(sweep.model_size) > 1 and lacks("model_size"):
        yield ("model_size",)
    accumulation_varies = len(sweep.grad_accumulation) > 1 or "auto" in sweep.grad_accumulation
    if accumulation_varies and lacks("grad_accumulation", "global_batch"):
        yield ("grad_accumulation",)
    if len(sweep.precision) > 1 and lacks("precision"):
        yield ("precision",)
    for name, values in sweep.params.items():
        if len(values) > 1 and lacks(name, f"params.{name}"):
            yield ("params", name)


def _describe_unreached(key: Key, sweep: Sweep, placeholders: set[str]) -> str:
    """Say which placeholder the key needs, and point out one that looks like a misspelling of it."""
    needed = "batch_per_worker" if key == ("global_batch",) else key[-1]
    unknown = sorted(placeholders - {*POINT_KEYS, *sweep.params, "gpus"})
    misspelled = [name for name in unknown if closest(name, [needed])]
    hint = f"{{{misspelled[0]}}} names nothing. " if misspelled else ""
    return (
        f"{'.'.join(key)} is swept, but reaches no placeholder, so the script would never see it. "
        f"{hint}Put {{{needed}}} in the script line, after the script's own flag."
    )
