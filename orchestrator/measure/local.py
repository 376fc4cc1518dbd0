"""Runs one trial of a job on this machine, to debug the job or a backend.

python -m orchestrator.measure.local '{"workload": "mlp", "model_size": 256, "workers": 2, "device": "gpu"}'
"""

import contextlib
import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from orchestrator.measure.tasks import TimeTask
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from orchestrator.trial.resources import Resources
from orchestrator.trial.target import Job
from orchestrator.trial.trial import Trial


def main(settings: dict[str, Any]) -> int:
    """Run one trial from a flat dict of `Job`, `Resources` and `TimeTask` fields. Print it, and return the status."""
    parts: list[Any] = []
    for part in (Job, Resources, TimeTask):
        names = {field.name for field in fields(part)} & settings.keys()
        parts.append(part(**{name: settings.pop(name) for name in names}))
    if settings:
        sys.exit(f"A trial has no setting {', '.join(settings)}.")
    trial = Trial(*parts)
    with contextlib.closing(Node(code_dir=Path.cwd())) as node:
        result = combine(trial, node.run_alone(trial))

    print(result.log, result.error or "", file=sys.stderr)
    measured = vars(result.measured) if result.measured else {}
    windows = [row._asdict() for row in result.diagnostics]
    print(json.dumps({"status": result.status, **measured, "diagnostics": windows}, indent=2, default=repr))
    return 0 if result.status == "ok" else 1


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
