"""Finds a PyTorch script's steps, whichever library runs its loop."""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from orchestrator.backends.session import ALL_WINDOWS
from orchestrator.backends.torch_session import CudaClock, weigh
from orchestrator.errors import InputError
from orchestrator.patching import around, on_import
from orchestrator.probe.steps import Probe
from orchestrator.probe.torch.counting import LOOKED_AT, Counter
from orchestrator.probe.torch.gradient_sync import GradientSync
from orchestrator.probe.torch.layout import Layout, graph
from orchestrator.probe.torch.loader import Loaders
from orchestrator.spec.report import Trained

_SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"
MAX_STEPS_OF_OTHERS = 20  # After these, the optimizer that marked the steps has been put away.


class Hooks:
    """A step runs from one update by the first optimizer to its next. With none, each backward pass ends one."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._gpu = probe, probe.resources.device == "gpu"
        self._layout = layout = Layout()
        self._counter, self._loaders, self._exchange = (
            Counter(probe, layout),
            Loaders(probe),
            GradientSync(probe, layout),
        )
        self._inside = self._has_optimizer = self._exchanged = False
        self._depth = self._backwards = self._others = 0
        self._lead: Any = None
        self._thread = threading.get_ident()
        self._weights: dict[int, Any] = {}
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._trained: set[int] = set()
        self._loss: Any = None
        self._unscaled: Any = None
        self._looking = True
        self._windows: Sequence[str] = ()
        if self._gpu:
            probe.stopwatch.device = CudaClock()
        call = torch.nn.Module.__call__

        def module_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Every layer comes through here, so these tests are all that an inner one pays.
            if torch.compiler.is_compiling():
                return call(module, *args, **kwargs)
            if self._looking:
                self._counter.inner(module, args)
            if self._inside:
                return call(module, *args, **kwargs)
            return self.forward(call, module, args, kwargs)

        torch.nn.Module.__call__ = module_call
        around(torch.autograd, "backward", self._backward)
        around(torch.optim.Optimizer, "__init__", self._optimizer_made)
        around(torch.amp.GradScaler, "scale", self._scale)
        on_import(_SHARDED_SCALER, lambda module: around(module.ShardedGradScaler, "scale", self._scale))
        around(torch.amp.GradScaler, "step", self._scaler_step)
        around(torch.amp.GradScaler, "unscale_", self._unscale)
        on_import("deepspeed", lambda module: around(module.DeepSpeedEngine, "step", self._engine_step))
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)

    @property
    def windows(self) -> Sequence[str]:
        return self._windows

    def drain(self, step_time_s: float) -> None:
        self._loaders.drain(step_time_s)

    def inspect(self) -> Trained:
        probe, exchange, weights = self._probe, self._exchange, list(self._weights.values())
        layout, several = self._layout, probe.process.world_size > 1
        own = torch.device("cuda", 0 if probe.script.pins_gpu else probe.process.local_rank)
        if self._gpu and weights and not layout.split and all(weight.device != own for weight in weights):
            raise InputError(
                f"this worker's GPU is {own}, but the script put its weights on {weights[0].device}. "
                'Have it use the device "cuda", with no number, or the one in LOCAL_RANK.'
            )
        if several and not weights:
            probe.warn("The probe saw no gradients, so it could not check that the workers sync any.")
        if probe.instrument.replays and probe.metering:
            self._windows = self._possible_windows(apart=several and bool(weights) and layout.can_run_apart)
        weighed = weigh(weights, None if layout.split else lambda weight: weight)
        if sizes := layout.whole_sizes():
            total, size = sum(count for count, _ in sizes), sum(count * width for count, width in sizes)
            weighed = replace(weighed, parameters=total, gradient_bytes=size)
        if layout.pipeline_parallel > 1:
            total = sum(probe.peers.gather(weighed.parameters or 0))
            weighed = replace(weighed, parameters=total * layout.pipeline_parallel // probe.process.world_size)
        return replace(
            weighed,
            first_batches=None if exchange.estimated else self._counter.digest,
            transport=exchange.transport,
            precision=self._counter.precision,
            backend=layout.backend,
            tensor_parallel=layout.tensor_parallel,
            pipeline_parallel=layout.pipeline_parallel,
            loss=None if self._loss is None else float(self._loss),
        )

    def _possible_windows(self, apart: bool) -> Sequence[str]:
        if all(self._probe.peers.gather(self._loaders.replayable)):
            # A sharded model may hold collectives that the probe cannot see, so none of its ranks may rest.
            windows = [name for name in ALL_WINDOWS if name != "solo" or not self._layout.split]
            return windows if apart else ("replay",)
        self._probe.note("The script's batches come from no DataLoader, so data loading is part of compute.")
        return ("apart",) if apart else ()

    def forward(self, call: Any, model: Any, args: Any, kwargs: Any) -> Any:
        """`call(model, ...)`, watched as an outermost forward pass."""
        weight = next((weight for weight in model.parameters() if weight.requires_grad), None)
        loading = threading.get_ident() in self._loaders.loading or os.getpid() != self._probe.pid
        if weight is None or loading:  # a loss, a metric, a frozen part or a transform
            return self._unwatched(call, model, *args, **kwargs)
        probe, began, self._thread = self._probe, time.perf_counter(), threading.get_ident()
        # The weight stands for the model, with or without its wrappers.
        evaluating = not model.training and id(weight) in self._trained
        if torch.is_grad_enabled() and not evaluating:
            probe.training(began)
            self._models[id(model)] = model
            if model.training:
                self._trained.add(id(weight))
        else:
            probe.not_training(id(weight), began, evaluating)
        output = self._unwatched(call, model, *args, **kwargs)
        self._counter.forward(
            model, args, kwargs, output, (self._loaders.fetches, self._backwards, self._layout.micro_batches)
        )
        return output

    def _unwatched(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:  # A transform in a loading thread must not hide the training.
            return function(*args, **kwargs)
        self._inside = True
        try:
            return function(*args, **kwargs)
        finally:
            self._inside = False

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._inside:
            return original(tensors, *args, **kwargs)
        self._probe.stopwatch.cancel_pause()  # What looked like evaluation is trained on.
        self._probe.training(time.perf_counter())
        self._exchange.backward_starts()
        self._unwatched(original, tensors, *args, **kwargs)  # Checkpointed layers run forward again in here.
        self._backwards += 1
        self._exchanged = False
        if torch.is_tensor(tensors) and tensors.numel() == 1:
            self._loss = tensors.detach() if self._unscaled is None else self._unscaled
        self._unscaled = None
        if not self._has_optimizer:
            weights = [weight for model in self._models.values() for weight in model.parameters()]
            self._exchange_gradients(
                weights or [node.variable for node in graph([tensors]) if hasattr(node, "variable")]
            )
            self._probe.step_seen(self._counter.take())

    def _optimizer_made(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        original(*args, **kwargs)

    def _exchange_gradients(self, weights: list[Any]) -> None:
        trainable = {id(weight): weight for weight in weights if weight.requires_grad}
        self._weights |= trainable
        self._looking = len(self._probe.done) < LOOKED_AT
        if self._looking:
            self._layout.look_at(self._models.values(), trainable.values())
        self._exchange.before_update(list(trainable.values()))

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._depth += 1  # Subclasses and wrapping optimizers come through here twice.
        if self._depth > 1:
            return args, kwargs
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._prepare(optimizer)
            return args, kwargs

        def then_prepare() -> Any:
            loss = closure()
            self._prepare(optimizer)
            return loss

        return args[:1], kwargs | {"closure": then_prepare}

    def _prepare(self, optimizer: Any) -> None:
        if self._exchanged is not optimizer:
            self._exchanged = optimizer
            self._exchange_gradients([weight for group in optimizer.param_groups for weight in group["params"]])

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._exchanged = False
        self._others += 1
        if self._lead is None or self._lead is optimizer or self._others > MAX_STEPS_OF_OTHERS:
            self._lead, self._others = optimizer, 0
            self._probe.step_seen(self._counter.take())

    def _scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        """Keep the loss as it was before the scaler multiplied it."""
        if torch.is_tensor(outputs) and outputs.numel() == 1:
            self._unscaled = outputs.detach()
        return original(scaler, outputs)

    def _unscale(self, original: Any, scaler: Any, optimizer: Any) -> None:
        self._prepare(optimizer)  # All copies must find the same overflows.
        original(scaler, optimizer)

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """An update that the scaler skips is a step all the same."""
        self._before_update(optimizer, (), {})
        result = original(scaler, optimizer, *args, **kwargs)
        self._after_update(optimizer)
        return result

    def _engine_step(self, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed calls its optimizer once for each parameter group, and not at all after an overflow."""
        updates = engine.is_gradient_accumulation_boundary()
        self._depth += 1
        result = original(engine, *args, **kwargs)
        self._depth -= 1
        if updates:
            self._exchange_gradients(list(engine.module.parameters()))
            self._probe.step_seen(self._counter.take())
        return result
