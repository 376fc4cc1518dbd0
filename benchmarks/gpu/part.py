"""What parts share. A part is a module with a function `run(folder) -> Outcome`, where the folder is its scratch."""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parent / "scripts"
KEPT = "BENCHMARK_KEPT_FOLDER"


@dataclass(frozen=True)
class Outcome:
    status: Literal["ok", "wrong", "lacking", "failed", "out of time"]
    """A part is `wrong` if it ran to its end and a figure is not what it should be."""
    figures: dict[str, Any] = field(default_factory=dict)
    why: str | None = None


def judged(figures, wrong):
    """Return the outcome of a part that ran to its end, given the names of the figures that are wrong."""
    if wrong:
        return Outcome("wrong", figures, "; ".join(wrong))
    return Outcome("ok", figures)


def kept_folder():
    """Return the folder for the files that are kept beside the report."""
    folder = Path(os.environ.get(KEPT, "gpu-files"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def printed_json(script, *arguments, env=None):
    """Run one of `scripts/`, and return the JSON on its last line."""
    command = [sys.executable, SCRIPTS / script, *map(str, arguments)]
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _run(module, folder):
    try:
        from orchestrator.node.hardware import describe

        hardware = describe()
        if not hardware.gpus:
            return Outcome("lacking", why=hardware.gpu_error or "It needs an NVIDIA GPU.")
        return importlib.import_module(module).run(folder)
    except ModuleNotFoundError as error:
        return Outcome("lacking", why=f"It needs the module {error.name}.")


if __name__ == "__main__":
    module, folder = sys.argv[1], Path(sys.argv[2])
    (folder / "outcome.json").write_text(json.dumps(asdict(_run(module, folder))))
