"""A sweep's throughput for GPT-2, over what the script clocks for itself just before and just after."""

import json
import statistics

import transformers  # noqa: F401 (the script needs it, and so this part is lacking without it)

import orchestrator
from benchmarks.gpu.part import SCRIPTS, Outcome, judged, printed_json

SCRIPT = "gpt2.py"
SECONDS = 4
REPEATS = 3
TOLERANCE = 0.1
COLUMNS = ["basis", "status", "samples_per_s", "step_time_s", "data_wait_s", "peak_memory_bytes", "disturbance"]


def run(folder):
    before = printed_json(SCRIPT, SECONDS)
    keys = {"script": SCRIPT, "base_dir": SCRIPTS, "gpus": 1, "seconds": SECONDS, "repeats": REPEATS, "explain": False}
    trials = orchestrator.run(keys, output=folder / "results", ray=False).trials
    measured = trials[trials.status == "ok"]
    if measured.empty:
        return Outcome("failed", {"own_clock": [before]}, f"No trial was ok: {trials.error.iloc[0]}")
    after = printed_json(SCRIPT, SECONDS)

    own_rate = statistics.mean([before["samples_per_s"], after["samples_per_s"]])
    ratio = measured.samples_per_s.median() / own_rate
    rows = json.loads(trials.filter(COLUMNS).to_json(orient="records"))  # This turns NaN into null.
    figures = {"ratio": ratio, "own_clock": [before, after], "trials": rows}
    wrong = [f"The sweep gave {ratio:.2f} times the script's own rate."] if abs(ratio - 1) > TOLERANCE else []
    return judged(figures, wrong)
