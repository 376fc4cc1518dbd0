"""The evidence on which DDP's remedies are safe, and `no_sync` from outside."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from orchestrator.spec.tuning import Built
from orchestrator.tuning.rank.builds import Builds, frames, names_in
from orchestrator.tuning.rank.proofs import attempt
from orchestrator.tuning.rank.proofs.accumulation import Accumulating, gradients_read_unsynced
from orchestrator.tuning.rank.proofs.program import Program, Running, running

BUFFERS_COMPARED = 20  # steps, and then at each power of two


class Wrapped:
    def __init__(self, builds: Builds, built: Built, ddp: Any) -> None:
        self._builds, self._built, self._ddp = builds, built, ddp
        self._passes, self._synced = 0, True
        self._per_step: list[int] = []
        self._used: set[int] = set()
        self._forward_at: dict[Any, Any] = {}
        self._forward_lines: dict[Any, set[int]] = defaultdict(set)
        self._optimizers: dict[int, Any] = {}
        self._seen: Accumulating | None = None
        self._weights = [weight for weight in ddp.parameters() if weight.requires_grad]
        builds.run_statements(built, ddp)
        if not (builds.tuning.survey or builds.tuning.edits):
            return
        edits = [edit for edit in builds.tuning.edits if (edit.kind, edit.number) == ("accumulation", built.number)]
        self._every = int(edits[0].code) if edits else 0
        if builds.tuning.survey:
            builds.proofs.append(self._prove)
            self._buffers = [buffer.clone() for buffer in ddp.buffers()]
            built.facts |= {"buffers": len(self._buffers), "buffers_change": False, "unused": False}
            for weight in self._weights:
                weight.register_post_accumulate_grad_hook(lambda weight: self._used.add(id(weight)))
        if builds.tuning.survey or self._every:
            ddp.register_forward_pre_hook(self._forward)
            register_optimizer_step_pre_hook(self._step)

    def _forward(self, ddp: Any, _: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if self._every:
            ddp.require_backward_grad_sync = self._synced = self._passes + 1 >= self._every
            self._passes += 1
            return
        self._passes += ddp.require_backward_grad_sync
        self._built.facts["unused"] |= 0 < len(self._used) < len(self._weights)
        self._used = set()
        if len(self._per_step) < 2:
            self._forward_at = {frame.f_code: self._builds.call_in(frame) for frame in frames()}
            for frame in frames():
                self._forward_lines[frame.f_code].add(frame.f_lineno)

    def _step(self, optimizer: Any, *_: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer
        passes, self._passes = self._passes, 0
        if passes and not self._synced:  # an epoch's last, short step
            for weight in (weight for weight in self._weights if weight.grad is not None):
                dist.all_reduce(
                    weight.grad.div_(dist.get_world_size(self._ddp.process_group)), group=self._ddp.process_group
                )
        if self._every or not passes:
            return
        self._per_step.append(passes)
        steps = len(self._per_step)
        if steps < BUFFERS_COMPARED or steps & (steps - 1) == 0:
            pairs = zip(self._buffers, self._ddp.buffers(), strict=False)
            self._built.facts["buffers_change"] |= not all(torch.equal(*pair) for pair in pairs)
            self._note_accumulation(statistics.median_high(self._per_step))

    def _note_accumulation(self, passes: int) -> None:
        """The loop is in the innermost function that makes both the forward pass and the step."""
        known = [each for each in self._builds.survey.of("accumulation") if each.number == self._built.number]
        loop = next((frame for frame in frames() if frame.f_code in self._forward_at), None)
        if not known:
            known = [Built("accumulation", self._built.number, at=self._forward_at[loop.f_code] if loop else None)]
            self._builds.survey.built += known
            if loop:
                known[0].name = next((name for name, value in names_in(loop) if value is self._ddp), None)
                at_step, forward_line = Running(loop, loop.f_lineno), min(self._forward_lines[loop.f_code])
                self._seen = Accumulating(self._ddp, [], running(frames()), at_step, forward_line)
        known[0].facts["syncs"] = passes

    def _prove(self, program: Program) -> None:
        for built in self._builds.survey.of("accumulation"):
            if built.number == self._built.number and built.facts["syncs"] > 1:
                built.findings["synced_reads"] = attempt(self._reads_unsynced(program, built))

    def _reads_unsynced(self, program: Program, built: Built) -> Iterator[str]:
        if not self._seen or not built.name:
            yield "the loop is a library's, or has no name for the DDP wrapper"
            return
        if any(len(lines) > 1 for lines in self._forward_lines.values()):
            yield "the model is called from more than one line"
        own = {id(weight) for weight in self._ddp.parameters()}
        self._seen.optimizers = [
            optimizer
            for optimizer in self._optimizers.values()
            if any(id(weight) in own for group in optimizer.param_groups for weight in group["params"])
        ]
        self._seen.buffers_change = self._built.facts["buffers_change"]
        yield from gradients_read_unsynced(program, self._seen)
        built.facts["sync_when"] = self._seen.sync_when
