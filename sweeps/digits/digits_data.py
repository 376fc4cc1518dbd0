"""The 1,797 handwritten digits that come with scikit-learn, 8x8 pixels each.

E. Alpaydin and C. Kaynak, Optical Recognition of Handwritten Digits, UCI Machine Learning Repository, 1998.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from orchestrator import Context, InputError


def batches(ctx: Context) -> list[tuple[np.ndarray, np.ndarray]]:
    """This rank's share of the digits, in full batches of (pixels, digit)."""
    # `build` runs in every trial, and importing scikit-learn takes far longer than reading its file.
    package = find_spec("sklearn")
    if package is None or package.origin is None:
        raise InputError("This example trains on scikit-learn's digits. Install it: pip install scikit-learn")
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",", dtype=np.float32)
    pixels, digits = table[:, :-1] / 16, table[:, -1].astype(np.int64)

    # Every rank shuffles alike, then takes its own rows. The last batch is filled up from the first.
    own = np.random.default_rng(ctx.seed).permutation(len(table))[ctx.rank :: ctx.world_size]
    steps = len(table) // (ctx.batch_per_worker * ctx.world_size) + 1
    return [(pixels[rows], digits[rows]) for rows in np.resize(own, (steps, ctx.batch_per_worker))]
