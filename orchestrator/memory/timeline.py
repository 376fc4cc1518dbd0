"""One step on fake tensors, from which the memory follows for any batch and any number of alike blocks."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from orchestrator.frameworks.batches import arrays
from orchestrator.memory.ledger import Ledger, optimizer_state

BATCH = 1009
"""The batch of the recorded step. It is a prime, so a tensor whose size it divides is one that grows with the batch."""


class MemoryTimeline:
    """The bytes that one worker holds at each moment of a step, by part: weights, gradients, and so on.

    A deep model is recorded with only a few blocks. The storages of one of them, its weights, gradients, optimizer
    state and saved activations, are then counted once for each block that it stands for.
    """

    def __init__(self, session: Any, batches: list[Any], block: Any, copies: int, in_buckets: bool) -> None:
        """Record one step of the session, counting the memory of `block` `copies` times.

        With `in_buckets`, add a second copy of the gradients, as DDP's buckets hold.
        """
        step = _RecordedStep(session, batches, block)
        sizes = np.array(step.ledger.sizes) * np.where(step.mask(step.repeated), copies, 1)
        masks = step.masks_by_part()
        misleading = step.backward_pass_of_block(masks)
        self._parts = {
            part: np.delete(step.ledger.totals(sizes * mask, step.optimizer_state), misleading)
            for part, mask in masks.items()
        }
        if in_buckets:
            self._parts["buffers"] += self._parts["gradients"].max()

    def parts(self, batch: int) -> dict[str, np.ndarray]:
        """Return each part's bytes at each moment of a step at this batch."""
        return self._parts | {"activations": self._parts["activations"] // BATCH * batch}

    def largest_batch(self, limit_bytes: float) -> int:
        """Return the largest batch that stays within the limit at every moment, or 1 if none does."""
        fixed_bytes = sum(self.parts(0).values())
        sample_bytes = np.maximum(self.parts(1)["activations"], 1)
        return max(1, int(((limit_bytes - fixed_bytes) / sample_bytes).min()))


class _RecordedStep:
    """Runs one step under a ledger, and sorts its storages. The sets hold the ledger's numbers for them."""

    def __init__(self, session: Any, batches: list[Any], block: Any) -> None:
        self.ledger = Ledger()
        self._model = session.plain
        self._block_weights = list(block.parameters()) if block else []
        self._weights = self.ledger.numbers([*self._model.parameters(), *self._model.buffers()])
        self.repeated = self.ledger.numbers(self._block_weights)
        """The storages that every block like this one has its own copy of."""
        self.ledger.numbers(arrays(batches))
        self._gradients: set[int] = set()
        self._saved: set[int] = set()
        """What the block made in its forward pass, and keeps for its backward pass."""
        self._block_first = self._block_end = self._forward_end = 0

        if block:
            block.register_forward_pre_hook(self._block_starts)
            block.register_forward_hook(self._block_ends)
        self._model.register_forward_hook(self._forward_ends)
        session.optimizer.register_step_pre_hook(self._update_starts)
        with self.ledger.recording():
            session.step(batches, True)
        self.optimizer_state = self.ledger.numbers(optimizer_state(session.optimizer, self._model.parameters()))
        self.repeated |= self._saved | self.ledger.numbers(optimizer_state(session.optimizer, self._block_weights))

    def mask(self, numbers: Iterable[int]) -> np.ndarray:
        """Return, for every storage, whether it is one of these."""
        return np.isin(np.arange(len(self.ledger.sizes)), list(numbers))

    def masks_by_part(self) -> dict[str, np.ndarray]:
        """Return a mask over the storages for each part: weights, gradients, optimizer, activations and buffers.

        A storage with no known role is an activation if it grows with the batch, and otherwise a buffer.
        """
        others = ~self.mask(self._weights | self._gradients | self.optimizer_state)
        grows = np.array(self.ledger.sizes) % BATCH == 0
        return {
            "weights": self.mask(self._weights),
            "gradients": self.mask(self._gradients),
            "optimizer": self.mask(self.optimizer_state),
            "activations": others & grows,
            "buffers": others & ~grows,
        }

    def backward_pass_of_block(self, masks: dict[str, np.ndarray]) -> slice:
        """Return the slice of events from the block's first new gradient or freed activation to its last.

        In between it holds some of both. Multiplying that would count as if all blocks were halfway through their
        backward pass at once, which they never are.
        """
        numbers, signs = np.array(self.ledger.events).T
        frees_activation = (signs < 0) & (self.mask(self._saved) & masks["activations"])[numbers]
        makes_gradient = (signs > 0) & masks["gradients"][numbers]
        events = np.flatnonzero((frees_activation | makes_gradient) & self.mask(self.repeated)[numbers])
        events = events[events >= self._forward_end]
        return slice(events[0], events[-1]) if len(events) else slice(0)

    def _block_starts(self, *_: Any) -> None:
        self._block_first = len(self.ledger.sizes)

    def _block_ends(self, *_: Any) -> None:
        self._block_end = len(self.ledger.sizes)

    def _forward_ends(self, *_: Any) -> None:
        self._saved = {number for number in self.ledger.live if self._block_first <= number < self._block_end}
        self._forward_end = len(self.ledger.events)

    def _update_starts(self, *_: Any) -> None:
        self._gradients |= self.ledger.numbers(weight.grad for weight in self._model.parameters())
        self.repeated |= self.ledger.numbers(weight.grad for weight in self._block_weights)
