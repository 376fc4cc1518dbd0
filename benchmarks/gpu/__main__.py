"""Runs each part in turn, and writes the file anew after each, so that an interrupted run leaves what it found."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import psutil

from benchmarks import gpu
from benchmarks.gpu.part import KEPT, ROOT, Outcome
from orchestrator.simulated_gpu.gpus import simulated_type

PARTS = {
    "machine": 30,
    "self_test": 150,
    "planted": 120,
    "faults": 150,
    "gpu_tests": 240,
    "real_script": 240,
    "simulator": 240,
    "gpu_type": 300,
}
"""Each part's module, with the seconds after which it is taken to hang. A new part needs only a line here."""
TOTAL_S = 570
"""No part runs past this, whatever its own limit."""
LOG_TAIL = 4000


def main():
    parser = argparse.ArgumentParser(description=gpu.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    given = parser.parse_args()
    for name in given.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name}. Use {', '.join(PARTS)}.")

    os.environ[KEPT] = str(given.output.absolute().with_name(f"{given.output.stem}-files"))
    report = heading()
    write(report, given.output)
    began = time.monotonic()
    for name in given.parts or PARTS:
        left_s = TOTAL_S - (time.monotonic() - began)
        record = run_part(f"benchmarks.gpu.{name}", min(PARTS[name], left_s))
        report["parts"][name] = record
        report["seconds"] = round(time.monotonic() - began, 1)
        write(report, given.output)
        print(f"{name}: {record['status']}, {record['seconds']:.0f} s. {record['why'] or ''}", flush=True)
    print(f"Wrote {given.output}. {report['remark'] or ''}")
    sys.exit(int(any(record["status"] != "ok" for record in report["parts"].values())))


def heading():
    gpu_type = simulated_type()
    return {
        "basis": "simulated" if gpu_type else "measured",
        "remark": f"Every figure is from a simulated {gpu_type}, and none is measured." if gpu_type else None,
        "started_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": 0,
        "parts": {},
    }


def write(report, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=2) + "\n")


def run_part(module, limit_s):
    """Return a part's record: its outcome, its seconds, and the end of its output unless it is `ok`."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        log = Path(scratch, "log")
        outcome = _outcome_of(module, Path(scratch), log, limit_s)
        output = log.read_text(errors="replace")[-LOG_TAIL:]
    seconds = round(time.monotonic() - began, 1)
    return asdict(outcome) | {"seconds": seconds, "log": None if outcome.status == "ok" else output}


def _outcome_of(module, folder, log, limit_s):
    command = [sys.executable, "-u", "-m", "benchmarks.gpu.part", module, folder]
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        status = process.wait(limit_s)
    except subprocess.TimeoutExpired:
        _kill_with_descendants(process)
        return Outcome("out of time", why=f"It was stopped after {max(limit_s, 0):.0f} s.")
    if status:
        return Outcome("failed", why=f"It exited with status {status}.")
    return Outcome(**json.loads((folder / "outcome.json").read_text()))


def _kill_with_descendants(process):
    """Trials have sessions of their own, and one that lived on would keep the GPU from the next part."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()


if __name__ == "__main__":
    main()
