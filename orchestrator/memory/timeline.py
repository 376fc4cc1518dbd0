"""One step on fake tensors, from which the memory follows for any batch and any number of alike blocks."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from orchestrator.frameworks.batches import arrays
from orchestrator.memory.ledger import Ledger, optimizer_state

BATCH = 1009
"""A prime: whatever has a size that it divides grows with the batch."""


class Timeline:
    def __init__(self, session: Any, batches: list[Any], block: Any, copies: int, in_buckets: bool) -> None:
        """`block` stands for so many `copies`. With `in_buckets`, DDP would hold the gradients a second time."""
        ledger, model = Ledger(), session.plain
        own = list(block.parameters()) if block else []
        weights = ledger.numbers([*model.parameters(), *model.buffers()])
        repeated = ledger.numbers(own)
        ledger.numbers(arrays(batches))
        gradients: set[int] = set()
        saved: set[int] = set()
        marks = {"block starts": 0, "block ends": 0, "forward ends": 0}

        def forward_ends(*_: Any) -> None:
            saved.clear()
            saved.update(n for n in ledger.live if marks["block starts"] <= n < marks["block ends"])
            marks["forward ends"] = len(ledger.events)

        def update_starts(*_: Any) -> None:
            gradients.update(ledger.numbers(weight.grad for weight in model.parameters()))
            repeated.update(ledger.numbers(weight.grad for weight in own))

        if block:
            block.register_forward_pre_hook(lambda *_: marks.update({"block starts": len(ledger.sizes)}))
            block.register_forward_hook(lambda *_: marks.update({"block ends": len(ledger.sizes)}))
        model.register_forward_hook(forward_ends)
        session.optimizer.register_step_pre_hook(update_starts)
        with ledger.recording():
            session.step(batches, True)
        state = ledger.numbers(optimizer_state(session.optimizer, model.parameters()))
        repeated |= saved | ledger.numbers(optimizer_state(session.optimizer, own))

        def among(numbers: Iterable[int]) -> np.ndarray:
            return np.isin(np.arange(len(ledger.sizes)), list(numbers))

        sizes = np.array(ledger.sizes) * np.where(among(repeated), copies, 1)
        masks = {"weights": among(weights), "gradients": among(gradients), "optimizer": among(state)}
        others = ~among(weights | gradients | state)
        masks["activations"] = others & (np.array(ledger.sizes) % BATCH == 0)
        masks["buffers"] = others & ~masks["activations"]
        # While the block is in its backward pass, it is unlike any of those that it stands for.
        numbers, signs = np.array(ledger.events).T
        turning = np.where(signs < 0, (among(saved) & masks["activations"])[numbers], masks["gradients"][numbers])
        turning = np.flatnonzero(turning & among(repeated)[numbers])
        turning = turning[turning >= marks["forward ends"]]
        unlike = slice(turning[0], turning[-1]) if len(turning) else slice(0)
        self._parts = {name: np.delete(ledger.totals(sizes * mask, state), unlike) for name, mask in masks.items()}
        self._parts["buffers"] += self._parts["gradients"].max() * in_buckets

    def parts(self, batch: int) -> dict[str, np.ndarray]:
        """Bytes at each moment."""
        return self._parts | {"activations": self._parts["activations"] // BATCH * batch}

    def largest_batch(self, limit_bytes: float) -> int:
        """1 if none fits."""
        fixed, each = sum(self.parts(0).values()), self.parts(1)["activations"]
        return max(1, int(((limit_bytes - fixed) / np.maximum(each, 1)).min()))
