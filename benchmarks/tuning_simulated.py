"""Trials until three faults are all mended in one candidate: `tune` against a random search over the same space.

    python -m benchmarks.tuning_simulated [--seeds 20]

`tune` is charged for its diagnosis, and both for a baseline. A candidate counts if it is as fast as any. In one case
two of the other remedies do harm, and in one none. Exits with 1 if `tune` needs more than half the trials, or misses
a fault.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
from pathlib import Path

from orchestrator.spec.result import TimeResult
from tests.fake_tuning import THREE_FAULTS, Script, switched_on, tune_on


def side_effects(on):
    if "static_graph" in on and "no_sync" in on:
        return TimeResult("failed", "DDP cannot skip the first sync of a static graph")
    return 1.15 if str(on.get("num_workers")) == "4" else 1


def mended(on, effect):
    return THREE_FAULTS.keys() <= on.keys() and effect(on) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds, missed = range(parser.parse_args().seeds), False
    for title, effect in (("some others harm", side_effects), ("no other harms", lambda on: 1)):
        ours, drawn, right = [], [], 0
        for seed in seeds:
            script, space = Script(noise=0.03, seed=seed, effect=effect), {}
            with tempfile.TemporaryDirectory() as folder:
                tuned = tune_on(script, Path(folder), f"seed={seed}")
            right += {change.name for change in tuned.changes} == THREE_FAULTS.keys()
            ours.append(next(n for n, trial in enumerate(script.ran, 1) if mended(switched_on(trial), effect)))
            for each in (*tuned.changes, *(each for each in tuned.rejected if each.value is not None)):
                space.setdefault(each.name, [None]).append(each.value)
            chance = random.Random(seed)
            for _ in range(50):
                draws = ({name: chance.choice(values) for name, values in space.items()} for _ in itertools.count())
                candidates = ({name: value for name, value in draw.items() if value is not None} for draw in draws)
                drawn.append(1 + next(n for n, on in enumerate(candidates, 1) if mended(on, effect)))
        ratio = statistics.mean(ours) / statistics.mean(drawn)
        print(
            f"{title}: tune {statistics.mean(ours):.1f} trials, random {statistics.mean(drawn):.1f}, ratio {ratio:.2f}"
            f"; exactly the three in {right} of {len(seeds)}"
        )
        missed |= ratio > 0.5 or right < len(seeds)
    sys.exit(missed)


if __name__ == "__main__":
    main()
