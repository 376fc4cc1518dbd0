"""Trials on this machine with no Ray, to debug a job or a backend.

python -m orchestrator.measure.local '{"workload": "mlp", "model_size": 256, "workers": 2, "device": "gpu"}'
"""

import json
import os
import sys
from pathlib import Path

from orchestrator.node.combine import Outcome, combine
from orchestrator.node.ranks import lay_out
from orchestrator.node.supervisor import Node
from orchestrator.spec.trial import Ending, Trial


def run_processes(node: Node, trial: Trial) -> list[Ending]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(trial.workers)]
    site = node.site(trial, trial.workers, gpus[: trial.workers] if trial.device == "gpu" else (), alone=True)
    return node.run(lay_out(trial, [site])[0])


def run_trial(node: Node, trial: Trial) -> Outcome:
    return combine(trial, run_processes(node, trial))


def main() -> None:
    node = Node("127.0.0.1", Path.cwd())
    try:
        outcome = run_trial(node, Trial(**json.loads(sys.argv[1])))
    finally:
        node.close()
    print(outcome.log, outcome.error or "", file=sys.stderr)
    print(json.dumps({"status": outcome.status, **outcome.measured, "diagnostics": outcome.diagnostics}, indent=2))
    sys.exit(outcome.status != "ok")


if __name__ == "__main__":
    main()
