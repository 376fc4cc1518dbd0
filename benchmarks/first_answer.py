"""The time from command to report with default settings, over that of a released version.

    python -m benchmarks.first_answer RELEASED [--pairs 2] [--no-ray] [NAME ...]

RELEASED is a checkout of that version, which runs in this Python. The two take turns to go first. Exits with 1 if they
advise different worker counts, or if a case's ratio is above its limit.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Case(NamedTuple):
    script: Path
    most_ratio: float


class Run(NamedTuple):
    seconds: float
    trials: int
    advised_workers: int


CASES = {
    "tutorial": Case(ROOT / "sweeps/tutorial/train.py", 1 / 2),
    "hf": Case(ROOT / "benchmarks/clocked/hf_bert.py", 1 / 2),
    "no_faster": Case(ROOT / "benchmarks/clocked/no_faster.py", 1 / 3),
}


def run(checkout, script, flags):
    """Sweep the script on 1 and 2 workers with the checkout's code."""
    env = os.environ | {"PYTHONPATH": str(checkout)}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "orchestrator", "run", *flags, "--workers=1,2", "--json", "--output", out]
        began = time.perf_counter()
        done = subprocess.run(
            [*command, "--", "torchrun", script.name], cwd=script.parent, env=env, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
    if done.returncode:
        sys.exit(f"The sweep of {script.name} failed with the code in {checkout}:\n{done.stderr}")
    [curve] = json.loads(done.stdout)["curves"]
    return Run(seconds, sum(point["repeats"] for point in curve["points"]), curve["recommended_workers"])


def passes(name, released, pairs, flags):
    """Time one case, print its figures, and return whether it is within its limit with the same advice."""
    case = CASES[name]
    ratios, advice = [], set()
    for pair in range(pairs):
        order = [("released", released), ("this", ROOT)]
        runs = {}
        for version, checkout in reversed(order) if pair % 2 else order:
            runs[version] = one = run(checkout, case.script, flags)
            print(f"{name}, {version}: {one.seconds:.0f} s, {one.trials} trials, use {one.advised_workers}", flush=True)
            advice.add(one.advised_workers)
        ratios.append(runs["this"].seconds / runs["released"].seconds)
    ratio = statistics.geometric_mean(ratios)
    agreement = "the same advice" if len(advice) == 1 else "different advice"
    print(f"{name}: {ratio:.2f} of the released version's time (limit {case.most_ratio:.2f}), {agreement}", flush=True)
    return ratio <= case.most_ratio and len(advice) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("released", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--no-ray", action="store_true")
    arguments = parser.parse_intermixed_args()
    released = arguments.released.resolve()
    if not (released / "orchestrator/__main__.py").is_file():  # Python would fall back on the installed version.
        parser.error(f"{released} is no checkout of scaling-orchestrator.")
    if set(arguments.names) - set(CASES) or arguments.pairs < 1:
        parser.error(f"Give one pair or more, and names among {', '.join(CASES)}.")
    flags = ["--no-ray"] if arguments.no_ray else ["--address", "local"]
    passed = [passes(name, released, arguments.pairs, flags) for name in arguments.names or CASES]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
