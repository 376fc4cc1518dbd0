"""`orchestrator init`: a sweep file and a job to start from."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.errors import InputError


def init(
    kind: Annotated[
        Literal["torch", "keras", "script"],
        typer.Argument(help="A PyTorch job, a Keras job, or a whole training script."),
    ] = "torch",
) -> None:
    """Write a commented sweep file and job to start from, in the current folder."""
    code = "train.py" if kind == "script" else "job.py"
    # A train.py that is already here is the very script that its owner wants to measure.
    own_script = kind == "script" and Path(code).is_file()
    templates = {"sweep.yaml": "own_script/sweep.yaml" if own_script else f"{kind}/sweep.yaml"}
    if not own_script:
        templates[code] = f"{kind}/{code}"

    taken = [name for name in templates if os.path.lexists(name)]
    if taken:
        verb = "exists" if len(taken) == 1 else "exist"
        raise InputError(f"{' and '.join(taken)} already {verb} here, so nothing was written. Use an empty folder.")
    for name, template in templates.items():
        try:
            with Path(name).open("xb") as file:
                file.write((files("orchestrator.cli") / "starters" / template).read_bytes())
        except OSError as error:
            raise InputError(f"{Path(name).absolute()}: cannot be written: {error.strerror}.") from None
    kept = f", for your own {code}" if own_script else ""
    print(f"Wrote {' and '.join(templates)}{kept}. Next: orchestrator run sweep.yaml")
