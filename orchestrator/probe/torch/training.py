"""The probe's PyTorch side: it starts the observer, and adds what a trial changes in the script's training."""

import os
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from orchestrator.backends.session import ALL_WINDOWS
from orchestrator.entry_points import Layer
from orchestrator.errors import InputError, Unsupported
from orchestrator.frameworks.torch.devices import DEVICE_TYPE, GpuClock, weigh
from orchestrator.hooks import builders
from orchestrator.hooks.torch.collectives import CollectiveObserver
from orchestrator.hooks.torch.steps import TorchObserver
from orchestrator.patching import around
from orchestrator.probe.steps import Probe
from orchestrator.probe.torch import short_epochs
from orchestrator.probe.torch.gradient_sync import GradientSync
from orchestrator.probe.torch.loader import LoaderReplay
from orchestrator.probe.torch.tensors import TorchTensors
from orchestrator.profiling.journal import Journal
from orchestrator.spec.note import Note
from orchestrator.spec.report import Trained

_SHUFFLES = [
    (torch, "randperm"),
    (np.random, "permutation"),
    (np.random, "shuffle"),
    (random, "shuffle"),
    (random.Random, "shuffle"),
]


class TorchProbe:
    def __init__(self, probe: Probe) -> None:
        self.windows: Sequence[str] = ()
        self._probe = probe
        self._observer = TorchObserver(probe.script.batch_per_worker, probe.script.count == "tokens")
        self._splitting = self._observer.splitting
        self._replay = LoaderReplay(probe)
        self._sync = GradientSync(probe, self._splitting)
        builders.DEEPSPEED.before(Layer.PROBE, _refuse_pipeline_engine)
        if probe.resources.on_gpu:
            probe.stopwatch.device = GpuClock()
        if probe.journal:
            _profile(probe, probe.journal)

    def drain(self, step_time_s: float) -> None:
        self._replay.drain(step_time_s)

    def inspect(self) -> Trained:
        probe, observer, splitting = self._probe, self._observer, self._splitting
        weights = list(observer.weights.values())
        several = probe.process.world_size > 1
        self._check_device(weights)
        if several and not weights:
            probe.warn(Note("probe.no_gradients"))
        if probe.instrument.replays and probe.metering:
            sends_messages = any(probe.peers.gather(self._sync.sends_messages))
            can_stop_sync = splitting.can_run_apart and not (observer.graphs.hold_backward or sends_messages)
            self.windows = self._possible_windows(apart=several and bool(weights) and can_stop_sync)
        return replace(
            self._weigh(weights),
            first_batches=None if self._sync.estimated else observer.counter.digest,
            shares_data=self._shares_data(),
            transport=self._sync.transport,
            precision=observer.counter.precision,
            backend=splitting.backend,
            threads=torch.get_num_threads(),
            tensor_parallel=splitting.tensor_parallel,
            pipeline_parallel=splitting.pipeline_parallel,
            loss=None if observer.loss is None else float(observer.loss),
        )

    def _shares_data(self) -> bool:
        """Return whether a rehearsal's other ranks would read these samples too. A port to DDP would shard them."""
        probe = self._probe
        return bool(probe.stage) and not self._sync.estimated and probe.stage.shared_data.is_shared(probe.feeders)

    def _check_device(self, weights: list[Any]) -> None:
        probe = self._probe
        if not probe.resources.on_gpu or not weights or self._splitting.split:
            return
        expected = torch.device(DEVICE_TYPE, 0 if probe.script.pins_gpu else probe.process.local_rank)
        if all(weight.device != expected for weight in weights):
            raise InputError(
                f"this worker's GPU is {expected}, but the script put its weights on {weights[0].device}. "
                f'Have it use the device "{DEVICE_TYPE}", with no number, or the one in LOCAL_RANK.'
            )

    def _weigh(self, weights: list[Any]) -> Trained:
        """Return the parameter count and bytes of the whole model, of which this rank may hold only a part."""
        splitting = self._splitting
        trained = weigh(weights, None if splitting.split else lambda weight: weight)
        sizes = splitting.unsharded_sizes()
        if sizes:
            parameters = sum(count for count, _ in sizes)
            size_bytes = sum(count * width for count, width in sizes)
            trained = replace(trained, parameters=parameters, gradient_bytes=size_bytes)
        if splitting.pipeline_parallel > 1:
            on_all_ranks = sum(self._probe.peers.gather(trained.parameters or 0))
            parameters = on_all_ranks * splitting.pipeline_parallel // self._probe.process.world_size
            trained = replace(trained, parameters=parameters)
        return trained

    def _possible_windows(self, apart: bool) -> Sequence[str]:
        """Return the diagnostic windows that all ranks can run. `apart` says whether they can train without syncing."""
        if not all(self._probe.peers.gather(self._replay.replayable)):
            self._probe.note(Note("probe.no_data_loader"))
            return ("apart",) if apart else ()
        if not apart:
            return ("replay",)
        if self._splitting.split:  # It may hold collectives that the probe cannot see, so no rank may rest.
            return [name for name in ALL_WINDOWS if name != "solo"]
        return ALL_WINDOWS


def _refuse_pipeline_engine(construction: builders.Construction) -> None:
    if construction.called == "PipelineEngine":
        raise Unsupported("the probe cannot follow DeepSpeed's pipeline engine.")


def _profile(probe: Probe, journal: Journal) -> None:
    """Cut epochs short, and tell the journal of collectives, shuffles and the calls that a cost can be traced to."""

    cores = len(os.sched_getaffinity(0))  # If the script then binds itself to fewer, its threads are not at fault.

    def ddp_built(construction: builders.Construction) -> None:
        keywords = ("find_unused_parameters", "bucket_cap_mb", "broadcast_buffers")
        journal.setting("backward", construction.origin.place, *keywords)

    def threads_set(construction: builders.Construction) -> None:
        if construction.args[0] * probe.local_size > cores:
            journal.setting("threads", construction.origin.place)

    short_epochs.install(probe, journal)
    journal.count_with(TorchTensors())
    builders.DDP.before(Layer.PROFILE, ddp_built)
    builders.THREADS.before(Layer.PROFILE, threads_set)
    if probe.process.world_size > 1:
        CollectiveObserver()
    for owner, name in _SHUFFLES:
        around(owner, name, journal.shuffling)
