"""One trial on this machine, to debug a job or a backend.

python -m orchestrator.measure.local '{"workload": "mlp", "model_size": 256, "workers": 2, "device": "gpu"}'
"""

import contextlib
import json
import sys
from pathlib import Path

from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from orchestrator.trial.trial import Trial

if __name__ == "__main__":
    trial = Trial(**json.loads(sys.argv[1]))
    with contextlib.closing(Node(code_dir=Path.cwd())) as node:
        result = combine(trial, node.run_alone(trial))
    print(result.log, result.error or "", file=sys.stderr)
    measured, windows = vars(result.measured) if result.measured else {}, [row._asdict() for row in result.diagnostics]
    print(json.dumps({"status": result.status, **measured, "diagnostics": windows}, indent=2))
    sys.exit(result.status != "ok")
