"""Points on a parabola, made anew for every step."""

import numpy as np

from orchestrator.job import Context
from orchestrator.workloads.batches import Batch, Batches, rank_random


class Points(Batches):
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx

    def load(self, index: int) -> Batch:
        # Between -1 and 1 no power overflows, and one learning rate suits every degree.
        x = rank_random(self.ctx, index).random((self.ctx.batch_per_worker, 1), np.float32) * 2 - 1
        return x, (5 * x + 2) * x + 3
