"""The two entry points that run on the cluster: one runs a submitted sweep, the other offers a job's results."""

import hashlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from orchestrator.results.location import lasting_root, output_of, ray_job_id

REQUEST_FOLDER = "orchestrator_request"
SUBMITTED = "ORCHESTRATOR_SUBMITTED"
NO_PYTHON_STATUS = 127

# Ray merges a job's standard output into its log, so these lines mark it.
ANSWER_BEGINS = "--- answer ---"
ANSWER_ENDS = "--- end of answer ---"
OFFER = "offer: "

_OFFER_S = 3600


def entrypoint(*arguments: str) -> str:
    """Return the shell line that runs this module with the first Python that has Ray.

    Ray's Python is not on the PATH if its environment was not activated, so the submitter's own path is tried last.
    """
    pythons = shlex.join(["python", "python3", sys.executable])
    has_ray = shlex.quote("import importlib.util as u; exit(not u.find_spec('ray'))")
    command = shlex.join(["-m", "orchestrator.executors.ray.jobs.on_cluster", *arguments])
    return f'for p in {pythons}; do "$p" -c {has_ray} 2>/dev/null && exec "$p" {command}; done; exit {NO_PYTHON_STATUS}'


def run() -> int:
    """Do `orchestrator run` as the uploaded request says, resuming any results that came with it."""
    uploaded = Path(__file__).parents[4] / REQUEST_FOLDER
    request = json.loads((uploaded / "request.json").read_text())
    missing = not_installed(request["dependencies"])
    if missing:
        print(
            f"The cluster's Python, {sys.executable}, lacks {', '.join(missing)}. Install them on every node, or list "
            "them under `pip:` in a file for --runtime-env."
        )
        return 2
    from orchestrator.sweep.model import ORIGIN_COMMENT

    output = request["output"] or str(lasting_root() / str(ray_job_id()))
    if (uploaded / "results").is_dir():
        shutil.copytree(uploaded / "results", output)
    base_dir = Path(request["base_dir"]).absolute()
    base_dir.mkdir(parents=True, exist_ok=True)
    sweep_yaml = f"{ORIGIN_COMMENT}{json.dumps(str(base_dir))}\n{request['sweep']}"
    return _run_sweep(sweep_yaml, ["--output", output, *request["flags"]])


def not_installed(distributions: Sequence[str]) -> list[str]:
    missing = []
    for name in distributions:
        try:
            metadata.distribution(name)
        except metadata.PackageNotFoundError:
            missing.append(name)
    return missing


def _run_sweep(sweep_yaml: str, flags: Sequence[str]) -> int:
    """Run the sweep in a subprocess, print its standard output between two marker lines, and return its status."""
    # Ray signals the sweep itself, which then saves what it has; this process stays to pass on its answer.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    with tempfile.TemporaryDirectory() as scratch:
        sweep = Path(scratch, "sweep.yaml")
        sweep.write_text(sweep_yaml, encoding="utf-8")
        command = [sys.executable, "-m", "orchestrator", "run", str(sweep), *flags]
        with Path(scratch, "answer").open("w+", errors="replace") as answer:
            status = subprocess.run(command, stdout=answer, env=os.environ | {SUBMITTED: "1"}).returncode
            answer.seek(0)
            print(ANSWER_BEGINS, answer.read().rstrip("\n"), ANSWER_ENDS, sep="\n")
    return status if status >= 0 else 128 - status  # A shell reports a signal in this way.


def offer(job_id: str) -> int:
    """Zip a job's results into Ray's `logs` folder, which the Jobs API serves, and print the archive's name.

    Wait until stopped, or for an hour, and then delete the archive. Return the exit status.
    """
    location = output_of(job_id)
    if not location or "://" in location or not Path(location).is_dir():
        print(OFFER + json.dumps({"location": location}))
        return 0
    # This file was unpacked in <session>/runtime_resources/py_modules_files/<package>.
    archive = Path(__file__).parents[7] / "logs" / f"orchestrator-{os.urandom(8).hex()}.zip"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
            for path in result_files(Path(location)):
                with suppress(FileNotFoundError):  # A sweep that is still running replaces its files.
                    packed.writestr(path.relative_to(location).as_posix(), path.read_bytes())
        with archive.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        print(OFFER + json.dumps({"location": location, "file": archive.name, "sha256": checksum}), flush=True)
        time.sleep(_OFFER_S)
    finally:
        archive.unlink(missing_ok=True)
    return 0


def result_files(folder: Path) -> list[Path]:
    """List a results folder's files, without the hidden ones, which are locks and half-written tables."""
    return sorted(path for path in folder.rglob("[!.]*") if path.is_file())


if __name__ == "__main__":
    sys.exit(offer(sys.argv[2]) if sys.argv[1] == "offer" else run())
