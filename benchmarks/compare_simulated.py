"""How often `compare --fail-below 0.95` fails two runs of one job, and one with a 15% slowdown, in simulation.

    python -m benchmarks.compare_simulated

The job has three points. Half of the noise's variance is drift that a round shares.
"""

from orchestrator.analysis.compare import compare
from tests.simulate import Step, point, simulate

PAIRS = 200


def run(seed, pace, noise, rounds):
    points, half = [point(workers) for workers in (1, 2, 4)], noise / 2**0.5
    return simulate(points, lambda _: Step(0.05 / pace), seed=seed, rounds=rounds, drift=half, noise=half)


def main():
    print("noise  repeats  unchanged fails  slowed fails")
    for noise, rounds in ((0.02, 3), (0.05, 3), (0.05, 6), (0.1, 6), (0.1, 12)):
        fails = {1.0: 0, 0.85: 0}
        for seed in range(PAIRS):
            before = run(seed, 1.0, noise, rounds)
            for pace in fails:
                fails[pace] += compare(before, run(seed + 999, pace, noise, rounds), 0.95).tripped
        print(f"{noise:5.0%}{rounds:9}{fails[1.0] / PAIRS:17.1%}{fails[0.85] / PAIRS:14.1%}")


if __name__ == "__main__":
    main()
