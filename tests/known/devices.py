"""A task that trains nothing, and says which GPUs its process was given."""

import json
import os

from orchestrator.measure.peers import Peers
from orchestrator.spec.result import Result
from orchestrator.trial.trial import Task


class TellDevices(Task):
    result_type = Result

    def run(self, process, reporter):
        if not process.serves:
            peers = Peers(process)
        seen = {"name": process.name, "visible": os.environ["CUDA_VISIBLE_DEVICES"], "local_rank": process.local_rank}
        print("DEVICES", json.dumps(seen))
        if not process.serves:
            peers.gather()
            reporter.report.status = "ok"
            reporter.save()
