"""Decides what a step's samples are, from what the sampler handed out and from the rows that the model saw."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.hooks.events import Basis, Count
from orchestrator.hooks.torch.ledger import Batch, Ledger


class Input(NamedTuple):
    """The size of the first tensor that a pass was given. All are 0 if it was given none."""

    rows: int = 0
    tokens: int = 0
    values: int = 0

    @classmethod
    def joined(cls, inputs: Sequence["Input"]) -> "Input":
        """Return the size that these inputs would have had as one."""
        return cls(*(sum(sizes) for sizes in zip(*inputs, strict=True)))


class SampleJudge:
    """Counts what the sampler handed out: a pair is one sample, and so is a graph, or a document in a packed row.

    The model's rows count instead where there is no sampler, where the model trained on only a part of the batch, and
    where the program generates what it trains on. If it is unclear how the rows came of the batch, the count is
    `unsure`.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._last = Count()
        self._lead_of_agreement = 0
        """The steps in which the rows were the sampler's count, less those in which they were not."""

    def count(self, inputs: Sequence[Input], generates: bool) -> Count:
        """Return the count of the step that has just ended, given one input for each batch that the model saw."""
        inputs = inputs or [Input()]
        rows_by_pass, tokens_by_pass, _ = zip(*inputs, strict=True)
        rows = sum(rows_by_pass)
        by_rows = Count(rows, sum(tokens_by_pass), len(inputs), rows, "rows")
        by_source = self._ledger.take(rows_by_pass)
        if generates:  # A loader gives only the prompts.
            return by_rows
        if not by_source:  # It may be training on its last batch again, or on a further part of it.
            was_converted = self._last.samples != self._last.rows and self._last.rows == rows
            return self._last._replace(tokens=by_rows.tokens, basis="unsure") if was_converted else by_rows

        totals = [sum(batch.samples for batch in batches) for batches in by_source]
        agrees = rows in (*totals, sum(totals))
        basis = "sampler" if agrees else self._basis(inputs, by_source[0], sum(totals))
        self._lead_of_agreement += 1 if agrees else -1
        self._last = Count(rows, by_rows.tokens, len(inputs), rows, basis)
        if basis == "sampler" and not agrees:
            self._last = self._last._replace(samples=sum(totals), batches=len(by_source[0]))
        return self._last

    def _basis(self, inputs: Sequence[Input], batches: Sequence[Batch], handed_out: int) -> Basis:
        """Return which to go by, where the model's rows are not as many as the samples that were handed out."""
        rows = sum(one.rows for one in inputs)
        first, batch = inputs[0], batches[0]
        if self._ledger.fetches_more_than_it_trains_on:
            return "unsure"
        if batch.opaque:
            return "sampler"
        if rows > handed_out:
            # A loader of single items may be giving whole batches, which its data set has made.
            may_be_a_batch = (self._ledger.batch_size or 1) == 1 and first.rows > 2
            return "unsure" if may_be_a_batch else "sampler"
        if self._lead_of_agreement > 0:  # Broken samples were dropped, or a stream has run out.
            return "rows"
        if not first.rows or _holds_whole_batch(first, batch):
            return "sampler"
        return "rows" if batch.samples % first.rows == 0 else "unsure"


def _holds_whole_batch(given: Input, batch: Batch) -> bool:
    """Return whether an input with fewer rows than the batch has samples is all of it, packed, and not a slice."""
    packed_by_loader = batch.has_rows(given.rows)
    reshaped = not batch.listed and given.values in map(math.prod, batch.shapes)
    packed_in_loop = given.rows == 1 and given.values > batch.values_of_one_sample()
    return packed_by_loader or reshaped or packed_in_loop
