"""Observes DDP wrappers to judge which remedies are safe, and applies `no_sync` without editing the source."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from orchestrator.hooks.builders import Construction
from orchestrator.hooks.origins import span_of
from orchestrator.spec.setting import Call
from orchestrator.spec.tuning import Built
from orchestrator.trial.frames import users_frames
from orchestrator.tuning.rank.builds import Builds, names_in
from orchestrator.tuning.rank.proofs import attempt
from orchestrator.tuning.rank.proofs.accumulation import Accumulating, gradients_read_unsynced
from orchestrator.tuning.rank.proofs.program import Program, Running, running

STEPS_ALWAYS_CHECKED = 20
"""After these, buffers are compared only when the number of steps is a power of two."""


def ddp_built(builds: Builds, built: Built, construction: Construction) -> None:
    """Make the trial's edits to a new DDP wrapper, or in a survey start to observe it."""
    ddp = construction.instance
    builds.run_statements(built, ddp)
    accumulation_edits = builds.edits("accumulation", built.number)
    if accumulation_edits:
        _SyncOnLastPass(ddp, int(accumulation_edits[0].code))
    elif builds.tuning.survey:
        _DdpSurvey(builds, built, ddp)


class _SyncOnLastPass:
    """Has DDP sync gradients only in the last of a step's passes, as `no_sync` around the others would."""

    def __init__(self, ddp: Any, passes_per_step: int) -> None:
        self._ddp = ddp
        self._passes_per_step = passes_per_step
        self._passes = 0
        ddp.register_forward_pre_hook(self._before_forward)
        register_optimizer_step_pre_hook(self._before_update)

    def _before_forward(self, ddp: Any, _: Any) -> None:
        if torch.is_grad_enabled():
            self._passes += 1
            ddp.require_backward_grad_sync = self._passes >= self._passes_per_step

    def _before_update(self, *_: Any) -> None:
        if 0 < self._passes < self._passes_per_step:  # An epoch's last step was short, so none of its passes synced.
            group = self._ddp.process_group
            for weight in self._ddp.parameters():
                if weight.requires_grad and weight.grad is not None:
                    dist.all_reduce(weight.grad.div_(dist.get_world_size(group)), group=group)
        self._passes = 0


class _DdpSurvey:
    """Observes whether weights go unused, whether buffers change, and how many passes sync in each step."""

    def __init__(self, builds: Builds, built: Built, ddp: Any) -> None:
        self._builds = builds
        self._built = built
        self._ddp = ddp
        self._weights = [weight for weight in ddp.parameters() if weight.requires_grad]
        self._used_weights: set[int] = set()
        self._first_buffers = [buffer.clone() for buffer in ddp.buffers()]
        self._syncs = 0
        self._syncs_by_step: list[int] = []
        self._forward_calls: dict[CodeType, Call | None] = {}
        self._forward_lines: dict[CodeType, set[int]] = defaultdict(set)
        self._optimizers: dict[int, Any] = {}
        self._loop: Accumulating | None = None

        built.facts |= {"buffers": len(self._first_buffers), "buffers_change": False, "unused": False}
        for weight in self._weights:
            weight.register_post_accumulate_grad_hook(lambda weight: self._used_weights.add(id(weight)))
        ddp.register_forward_pre_hook(self._before_forward)
        register_optimizer_step_pre_hook(self._before_update)
        builds.proofs.append(self._prove)

    def _before_forward(self, ddp: Any, _: Any) -> None:
        """Count a syncing pass, note if the last one left weights unused, and record where the model is called."""
        if not torch.is_grad_enabled():
            return
        if ddp.require_backward_grad_sync:
            self._syncs += 1
        if 0 < len(self._used_weights) < len(self._weights):
            self._built.facts["unused"] = True
        self._used_weights = set()
        if len(self._syncs_by_step) < 2:
            frames = users_frames()
            self._forward_calls = {frame.f_code: self._builds.call_at(span_of(frame)) for frame in frames}
            for frame in frames:
                self._forward_lines[frame.f_code].add(frame.f_lineno)

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        """Record this step's number of syncs, and now and then check whether the buffers have changed."""
        self._optimizers[id(optimizer)] = optimizer
        if not self._syncs:
            return
        self._syncs_by_step.append(self._syncs)
        self._syncs = 0
        steps = len(self._syncs_by_step)
        if steps < STEPS_ALWAYS_CHECKED or steps.bit_count() == 1:
            if not all(map(torch.equal, self._first_buffers, self._ddp.buffers())):
                self._built.facts["buffers_change"] = True
            accumulation = self._accumulation() or self._note_loop()
            accumulation.facts["syncs"] = statistics.median_high(self._syncs_by_step)

    def _accumulation(self) -> Built | None:
        """Return the survey's record of this wrapper's training loop, if it has one yet."""
        records = self._builds.survey.of("accumulation")
        return next((built for built in records if built.number == self._built.number), None)

    def _note_loop(self) -> Built:
        """Record the loop, which is in the innermost function that makes both the forward pass and the update."""
        accumulation = Built("accumulation", self._built.number)
        self._builds.survey.built.append(accumulation)
        frames = users_frames()
        loop = next((frame for frame in frames if frame.f_code in self._forward_calls), None)
        if loop:
            accumulation.at = self._forward_calls[loop.f_code]
            accumulation.name = next((name for name, value in names_in(loop) if value is self._ddp), None)
            forward_line = min(self._forward_lines[loop.f_code])
            self._loop = Accumulating(self._ddp, [], running(frames), Running(loop, loop.f_lineno), forward_line)
        return accumulation

    def _prove(self, program: Program) -> None:
        accumulation = self._accumulation()
        if accumulation and accumulation.facts["syncs"] > 1:
            accumulation.findings["synced_reads"] = attempt(self._obstacles_to_no_sync(program, accumulation))

    def _obstacles_to_no_sync(self, program: Program, accumulation: Built) -> Iterator[str]:
        """Yield the reasons not to skip syncs in this loop. If there are none, record the `sync_when` test."""
        if not self._loop or not accumulation.name:
            yield "the loop is a library's, or has no name for the DDP wrapper"
            return
        if any(len(lines) > 1 for lines in self._forward_lines.values()):
            yield "the model is called from more than one line"
        self._loop.optimizers = list(filter(self._updates_this_model, self._optimizers.values()))
        self._loop.buffers_change = self._built.facts["buffers_change"]
        yield from gradients_read_unsynced(program, self._loop)
        accumulation.facts["sync_when"] = self._loop.sync_when

    def _updates_this_model(self, optimizer: Any) -> bool:
        weights = {id(weight) for weight in self._ddp.parameters()}
        return any(id(weight) in weights for group in optimizer.param_groups for weight in group["params"])
