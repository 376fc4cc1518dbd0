"""Fits the link model to published timings of collectives, and scores it on those that the fit did not see.

    python -m benchmarks.link_model [--presets] [collectives.csv]

Each system is fitted on every second message size, and where it has three or more rank counts, without every second
of those. It is scored on the other timings of 1 MB and more. Exits with 1 if the median error is over 15%.
`--presets` prints the constants of `orchestrator/sweep/links.py`, from all timings.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from orchestrator.spec.link import Link

TIMINGS = Path(__file__).parents[2] / "shared/data/gpu/collectives.csv"
PRESETS = {
    "nvlink2": "source == 'vtrain' and gpu == 'V100'",
    "nvlink3": "link == 'nvlink' and gpu.str.contains('A100') and source != 'vidur_dgx'",
    "nvlink4": "link == 'nvlink' and gpu.str.contains('NVIDIA H[12]00')",
    "nvlink5": "link == 'nvlink' and gpu.str.contains('B200')",
    "pcie4": "link == 'pcie4'",
    "pcie5": "link == 'pcie5'",
    "ethernet-10": "link == 'tcp_10'",
    "infiniband-100": "link == 'infiniband_100'",
    "infiniband-1600": "link == 'infiniband_8x200'",
    "efa-400": "source == 'aws_p4d'",
    "efa-3200": "link == 'efa_3200'",
}


def errors(link, table):
    """In logarithms."""
    times = [link.seconds(row.collective, row.size_bytes, row.ranks, row.nodes) for row in table.itertuples()]
    return np.log(np.array(times) * 1e6 / table["time_us"].to_numpy())


def fit(table):
    """One rank count says nothing of growth, so that stays where a weak prior puts it."""
    most = int(table["ranks"].max())

    def link(x):
        return Link("", np.exp(x[0]), np.exp(x[1]), x[2], x[3], most, np.exp(x[4]))

    def surprises(x):
        weights = np.where(table["size_bytes"] >= 10**6, 1, 0.3)
        return np.concatenate(
            [errors(link(x), table) * weights, [0.02 * (x[2] - 0.6), 0.05 * x[3], 0.003 * (x[4] - 12)]]
        )

    start = [np.log(table["busbw_gb_s"].max() * 1e9), np.log(1e-5), 0.6, 0, 12]
    return link(least_squares(surprises, start, loss="soft_l1", f_scale=0.1).x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", nargs="?", type=Path, default=TIMINGS)
    parser.add_argument("--presets", action="store_true")
    given = parser.parse_args()
    if not given.timings.exists():
        sys.exit(f"Skipped: there is no {given.timings}.")
    timings = pd.read_csv(given.timings).query("collective in ['all_reduce', 'all_gather', 'reduce_scatter']")
    if given.presets:
        for name, query in PRESETS.items():
            link = fit(table := timings.query(query))
            error = np.expm1(np.quantile(abs(errors(link, table[table["size_bytes"] >= 10**6])), 0.95))
            print(
                f'Link("{name}", {link.bytes_per_s:.3g}, {link.latency_s:.2g}, {link.latency_growth:.2f}, '
                f"{link.rate_growth:.2f}, {link.most_ranks}, {link.knee_bytes:.2g}, {error:.2f}),"
            )
        return
    every = []
    for system, table in timings.groupby(["source", "gpu", "link"]):
        counts = sorted(set(table["ranks"]))
        seen = (table.groupby(["collective", "ranks"])["size_bytes"].rank() % 2 == 1) & table["ranks"].isin(
            {*counts[::2], counts[-1]}
        )
        missed = abs(np.expm1(errors(fit(table[seen]), table[~seen & (table["size_bytes"] >= 10**6)])))
        print(f"{', '.join(system)}: {np.median(missed):.1%} of {len(missed)}")
        every += list(missed)
    print(f"All: median {np.median(every):.1%}, 90th percentile {np.quantile(every, 0.9):.0%}, of {len(every)}")
    sys.exit(int(np.median(every) > 0.15))


if __name__ == "__main__":
    main()
