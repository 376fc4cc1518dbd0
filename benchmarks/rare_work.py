"""How often the whole run's interval holds the truth, on generated loops with rare work and a fake clock.

    python -m benchmarks.rare_work [--loops 200] [--first 0]

Exits with 1 if under 90% of the intervals hold the true speed-up, or if any verdict is on the wrong side.
"""

import argparse
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.ratios import SAME_WITHIN
from orchestrator.diagnosis.summarize import summarize
from orchestrator.results.folder import Folder
from orchestrator.results.store import read_tables
from tests.fake_executor import run_on
from tests.fake_loops import executor_of, random_loop


class Judged(NamedTuple):
    seed: int
    truth: float
    point: CurvePoint

    @property
    def holds(self) -> bool:
        return self.point.speedup_low <= self.truth <= self.point.speedup_high

    @property
    def wrong_side(self) -> bool:
        wrong = {"faster": self.truth < 1, "slower": self.truth > 1, "same": abs(self.truth - 1) > SAME_WITHIN}
        return wrong.get(self.point.verdict, False)


def sweep_of(executor, folder: Path, *settings: str):
    """Sweep a fake script over 1 and 2 workers, and return the summary."""
    folder.mkdir(exist_ok=True)
    (folder / "train.py").touch()
    run_on(executor, {"script": "train.py", "workers": [1, 2], "base_dir": folder}, folder / "out", *settings)
    return summarize(read_tables(Folder(folder / "out")))


def judge(seed: int, folder: Path) -> Judged:
    loop, truth = random_loop(seed)
    summary = sweep_of(executor_of(loop, seed), folder / str(seed), "repeats=3")
    return Judged(seed, truth, summary.curves[0].points[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        loops = [judge(arguments.first + index, Path(folder)) for index in range(arguments.loops)]

    for loop in loops:
        if loop.wrong_side or not loop.holds:
            point = loop.point
            said = f"{point.speedup:.2f}x ({point.speedup_low:.2f} to {point.speedup_high:.2f}), {point.verdict}"
            print(f"seed {loop.seed}: truth {loop.truth:.2f}x, said {said}")
    held = sum(loop.holds for loop in loops)
    wrong = sum(loop.wrong_side for loop in loops)
    open_verdicts = sum(loop.point.verdict == "inconclusive" for loop in loops)
    error = statistics.median(abs(math.log(loop.point.speedup / loop.truth)) for loop in loops)
    width = statistics.median(math.log(loop.point.speedup_high / loop.point.speedup_low) / 2 for loop in loops)
    print(f"{held} of {len(loops)} intervals hold the truth; {wrong} on the wrong side; {open_verdicts} inconclusive")
    print(f"median error {error:.1%}; median half-width {width:.1%}")
    return int(held < 0.9 * len(loops) or wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
