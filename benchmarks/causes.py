"""Jobs with a planted cause, beside healthy ones: is the cause named, and is its size right? Needs root, for the lab.

python -m benchmarks.causes [--framework NAME] [--only WORD,WORD]
"""

import argparse
import json
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import orchestrator
from tests.lab import lab
from tests.ray_head import KNOWN

STEP_MS = 100
BATCH = 10
JOBS = {"torch": "torch_jobs.py:planted", "tensorflow": "keras_jobs.py:planted"}


@dataclass(frozen=True)
class Case:
    name: str
    params: dict
    lost_ms: dict
    """By cause, the main one first. None where the size is not known."""
    strong: bool = False

    def as_params(self):
        """A healthy step takes `STEP_MS` on two workers. Under strong scaling it must shrink with the batch."""
        return ({"sample_ms": STEP_MS / BATCH} if self.strong else {"step_ms": STEP_MS}) | self.params


def locked(ms):
    # Both ranks come to the lock together, so each step waits for one more load than the baseline's.
    return Case("loader behind a lock", {"lock_ms": ms, "step_ms": 20, "serial": 1}, {"input": ms})


ON_ONE_NODE = [
    locked(50),
    locked(120),
    Case("slow rank", {"slow_rank_ms": 25}, {"straggler": 25}),
    Case("slow rank", {"slow_rank_ms": 100}, {"straggler": 100}),
    Case("slow rank", {"slow_rank_ms": 40}, {"straggler": 40}, strong=True),
    Case("one rank's slow loader", {"slow_loader_ms": 50}, {"straggler": 50}),
    Case("huge gradient", {"gradient_mb": 30, "step_ms": 40}, {"communication": None}),
    Case("huge gradient", {"gradient_mb": 100}, {"communication": None}),
    Case("fixed cost a step", {"step_ms": 50}, {"small_batch": 25}, strong=True),
    Case("fixed cost a step", {"step_ms": 120, "sample_ms": 2}, {"small_batch": 60}, strong=True),
    Case("fixed cost a batch loaded", {"load_ms": 80}, {"input": 40}, strong=True),
    Case("shared core", {"shared_core_ms": 40, "step_ms": 10}, {"contention": None}),
    Case("shared core", {"shared_core_ms": 100, "step_ms": 0}, {"contention": None}),
    Case("healthy", {}, {}),
    Case("healthy", {"step_ms": 150}, {}),
    Case("healthy", {"load_ms": 60}, {}),
    Case("healthy", {}, {}, strong=True),
    Case("healthy", {"gradient_mb": 1, "step_ms": 200}, {}),
    Case("slow rank and fixed cost", {"slow_rank_ms": 90, "step_ms": 60}, {"straggler": 90, "small_batch": 30}, True),
    Case("fixed cost and slow rank", {"slow_rank_ms": 30, "step_ms": 160}, {"small_batch": 80, "straggler": 30}, True),
    Case("slow rank and gradient", {"slow_rank_ms": 200, "gradient_mb": 60}, {"straggler": 200, "communication": None}),
]
# Each of two workers sends the gradient's bytes once, and TCP carries 95.6% of the link's 100 Mbit/s.
MS_PER_MB = 8000 / 95.6
ON_A_SLOW_LINK = [
    Case("shaped link", {"gradient_mb": 0.4, "serial": 1}, {"communication": 0.4 * MS_PER_MB}),
    Case("shaped link", {"gradient_mb": 2, "serial": 1}, {"communication": 2 * MS_PER_MB}),
    Case("shaped link", {"gradient_mb": 1, "serial": 1}, {"communication": MS_PER_MB}, strong=True),
]


def sweeps(cases, folder, given):
    """One for each framework and kind of scaling, with a curve for each case."""
    cases = [case for case in cases if any(word in case.name for word in given.only.split(","))]
    for framework in [given.framework] if given.framework else JOBS:
        for strong in sorted({case.strong for case in cases}):
            chosen = {str(number): case for number, case in enumerate(cases) if case.strong == strong}
            plants = {number: case.as_params() | {"lock": str(folder / "lock")} for number, case in chosen.items()}
            sweep = {"workload": JOBS[framework], "workers": [1, 2], "repeats": 3, "seconds": 0.5}
            sweep |= {"global_batch": 2 * BATCH} if strong else {"batch_per_worker": BATCH}
            (folder / "cases.json").write_text(json.dumps(plants))
            (folder / "sweep.yaml").write_text(json.dumps(sweep | {"params": {"case": list(map(int, chosen))}}))
            yield framework, chosen


def judged(framework, chosen, summary):
    for curve in summary["curves"]:
        case, point = chosen[str(curve["key"]["params.case"])], curve["points"][-1]
        sizes = [1000 * point["lost_s"].get(cause, 0) / ms for cause, ms in case.lost_ms.items() if ms]
        yield {
            "framework": framework,
            "case": case.name,
            "scaling": curve["scaling"],
            "planted": " + ".join(case.lost_ms) or "none",
            "named": " + ".join(point["causes"]) or point["cause"],
            "right": point["cause"] == next(iter(case.lost_ms), "none"),
            "size": max(sizes, key=lambda size: abs(size - 1), default=None),
            "lost_ms": 1000 * sum(point["lost_s"].values()),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=JOBS)
    parser.add_argument("--only", default="", help="the cases whose names hold one of these words")
    given, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(KNOWN, Path(scratch, "jobs")))
        for number, (framework, chosen) in enumerate(sweeps(ON_ONE_NODE, folder, given)):
            results = orchestrator.run(folder / "sweep.yaml", output=Path(scratch, str(number)))
            rows += judged(framework, chosen, results.summary().to_json())
        if any(sweeps(ON_A_SLOW_LINK, folder, given)):
            with lab(nodes=2, rate="100mbit", cpus=1) as nodes:
                for framework, chosen in sweeps(ON_A_SLOW_LINK, folder, given):
                    done = nodes.orchestrator("submit", "--address", nodes.address, "sweep.yaml", "--json", cwd=folder)
                    rows += judged(framework, chosen, json.loads(done.stdout))
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(index=False))
    healthy, two = table["planted"] == "none", table["planted"].str.contains("+", regex=False)
    sized = (table["size"].dropna() - 1).abs() <= 0.2
    for name, part in (("one cause", ~healthy & ~two), ("two causes", two), ("healthy", healthy)):
        print(f"{name}: {table['right'][part].sum()} of {part.sum()} right")
    print(f"sized within 20%: {sized.sum()} of {len(sized)}")
    sys.exit(not (table["right"][~healthy].mean() >= 0.9 and table["right"][healthy].all() and sized.all()))


if __name__ == "__main__":
    main()
