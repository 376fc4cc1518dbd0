"""Finds a PyTorch program's passes and steps, whichever library runs its loop."""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from orchestrator import job, shield
from orchestrator.entry_points import Layer
from orchestrator.frameworks.batches import arrays
from orchestrator.hooks import builders, events
from orchestrator.hooks.torch.autograd import weights_behind
from orchestrator.hooks.torch.counting import SampleCounter, first_input
from orchestrator.hooks.torch.generation import Generation, Pass
from orchestrator.hooks.torch.graphs import Graphs
from orchestrator.hooks.torch.loaders import LoaderObserver
from orchestrator.hooks.torch.private import first_trainable
from orchestrator.hooks.torch.splitting import Splitting
from orchestrator.patching import around, around_when_imported, substitute

FIRST_STEPS = 2
"""These are always warm-up, so slower looks at the model cost nothing in them."""
MAX_STEPS_OF_OTHERS = 20
"""After so many updates by one other optimizer, the one that marked the steps is taken to have been put away."""


class TorchObserver:
    """Emits the events of `hooks.events` from the moment it is made. A process can have only one.

    A step runs from one update by the first optimizer to its next, so a GAN's two updates are one step. If the program
    builds no optimizer, each backward pass ends a step.
    """

    def __init__(self, declared_batch: int = 0, count_tokens: bool = False, passive: bool = False) -> None:
        """Install the hooks. `declared_batch` helps find the batch dimension; `count_tokens` forces counting tokens.

        A `passive` observer is for the user's own job. It keeps no weight alive, hands an optimizer its arguments as
        they were, and emits `GradientsReady` only in the first steps.
        """
        self._passive = passive
        self.splitting = Splitting()
        self._loaders = LoaderObserver()
        self.counter = SampleCounter(self.splitting, self._loaders.ledger, declared_batch, count_tokens)
        self.counter.unpacks = not passive
        self.graphs = Graphs(self.counter, lambda: self._inside_pass, self._announce_steps)
        self.weights: dict[int, Any] = {}
        """All that have been updated, by their ids."""
        self.loss: Any = None
        self._generation = Generation()
        self._pid = os.getpid()
        self._thread = threading.get_ident()

        self._inside_pass = False
        self._in_first_steps = True
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._trained_models: set[int] = set()
        self._backward_passes = 0
        self._unscaled_loss: Any = None

        self._has_optimizer = False
        self._updates_are_compiled = False
        self._lead_optimizer: Callable[[], Any] = lambda: None
        """A weak reference, so that an optimizer that is put away takes its state with it."""
        self._ready_optimizer: Any = None
        self._update_depth = 0
        self._open_updates = 0
        """Those that were still under way when the latest update ended."""
        self._updates_by_others: Counter[int] = Counter()
        """By the optimizer's id, since a program may have one for each weight."""
        self._steps = 0
        self._marked_steps = 0

        self._hook_passes()
        self._hook_updates()

    def adopt_process(self) -> None:
        """Follow training in this process, which may have been forked from the one that made the observer."""
        self._pid = os.getpid()

    def start_over(self, has_optimizer: bool) -> None:
        """Take the next steps for the first, after a time in which the hooks were off or not there."""
        self._has_optimizer |= has_optimizer
        self._lead_optimizer = lambda: None
        self._update_depth = self._open_updates = self._steps = self._marked_steps = 0
        self._in_first_steps = True

    def _hook_passes(self) -> None:
        substitute(torch.nn.Module, "__call__", self._module_call)
        around(torch.autograd, "backward", self._backward)
        around(torch.amp.GradScaler, "scale", self._scale)
        around_when_imported("torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler.scale", self._scale)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            around_when_imported(f"{package}.strategies.strategy:Strategy.training_step", self._lightning_step)

    def _hook_updates(self) -> None:
        builders.ANY_OPTIMIZER.before(Layer.OBSERVE, self._optimizer_built)
        register_optimizer_step_pre_hook(self._update_hook(self._before_update))
        register_optimizer_step_post_hook(self._update_hook(self._after_update))
        around(torch.amp.GradScaler, "unscale_", self._unscale)
        around(torch.amp.GradScaler, "step", self._scaler_step)
        around_when_imported("deepspeed:DeepSpeedEngine.step", self._deepspeed_step)
        job.step_listeners.append(self._step_marked)

    # Forward and backward passes

    def _module_call(self, call: Any) -> Any:
        """Make the stand-in for `Module.__call__`.

        Every layer comes through it, so it is a direct call with no chain of hooks, and its three tests are all that
        an inner layer pays. Under `torch.compile` it must touch nothing of ours, which would become a guard.
        """

        observer = self
        layer_called = shield.callback(self.counter.layer_called)
        forward = shield.hook(self._forward)

        # PyTorch's profiler takes the variable `self` of this function for the module.
        def module_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return call(self, *args, **kwargs)
            if observer._in_first_steps:
                layer_called(self, args)
            if observer._inside_pass:
                return call(self, *args, **kwargs)
            return forward(call, self, *args, **kwargs)

        return module_call

    def _lightning_step(self, original: Any, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Treat one worker's `training_step` as a forward pass that is given the batch, as it is under DDP."""
        if strategy.model is not strategy.lightning_module:
            return original(strategy, *args, **kwargs)

        def call(_model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return original(strategy, *args, **kwargs)

        return self._forward(call, strategy.model, *args, **kwargs)

    def _forward(self, call: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run `call(model, ...)` as an outermost forward pass, announce it and count it."""
        if self._generation.takes_in(model.training) and not (torch.is_grad_enabled() or self.graphs.capturing):
            return self._as_one_pass(call, model, *args, **kwargs)  # A rollout has many passes of a few microseconds.
        weight = first_trainable(model)
        in_loader = threading.get_ident() in self._loaders.loading_threads or os.getpid() != self._pid
        if weight is None or in_loader or torch.jit.is_tracing():  # a loss, a frozen part, a transform or an export
            return self._as_one_pass(call, model, *args, **kwargs)
        self._thread = threading.get_ident()
        first = first_input(args, kwargs)
        self._announce_forward(model, id(weight), first)
        output = self._as_one_pass(call, model, *args, **kwargs)
        if self._generation.traces_pass:
            self._generation.inferred(first, next(arrays(output), None), self._loaders.source, self._loaders.fetches)
        batch = (self._loaders.fetches, self._backward_passes, self.splitting.micro_batches)
        closely = self._is_early() and not self.graphs.capturing
        self.counter.forward(model, first, args, kwargs, output, batch, closely)
        return output

    def _announce_forward(self, model: Any, key: int, first: Any) -> None:
        """Emit `TrainingPass` or `InferencePass` for a forward pass with this first input, unless it generates.

        `key` identifies the model by the id of a weight, so it is the same with or without wrappers.
        """
        evaluating = not model.training and key in self._trained_models
        if evaluating or not torch.is_grad_enabled():
            seen = Pass(key, first, evaluating, time.perf_counter())
            if self.graphs.capturing or not self._generation.is_generation(seen):
                self.graphs.when_run(partial(self._inference_began, key, evaluating))
            return
        if not self.graphs.capturing:
            self._generation.training(first, self._loaders.source, self._loaders.fetches)
        self.graphs.when_run(self._training_began)
        self._models[id(model)] = model
        if model.training:
            self._trained_models.add(key)

    def _inference_began(self, key: int, evaluating: bool) -> None:
        events.emit(events.InferencePass(key, time.perf_counter(), evaluating))
        self._loaders.ledger.inference(evaluating)

    def _training_began(self) -> None:
        events.emit(events.TrainingPass(time.perf_counter()))
        self._loaders.ledger.training()

    def _backward_began(self) -> None:
        self._generation.backward()
        events.emit(events.BackwardBegan())
        self._training_began()

    def _as_one_pass(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, and treat the modules that it calls as inner layers, not as new forward passes."""
        if threading.get_ident() != self._thread:  # A transform in a loading thread must not hide the training.
            return function(*args, **kwargs)
        self._inside_pass = True
        try:
            return function(*args, **kwargs)
        finally:
            self._inside_pass = False

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        """Run a backward pass, emit its events and keep its loss. With no optimizer, also end the step."""
        if self._inside_pass:
            original(tensors, *args, **kwargs)
            return
        # An update that has outlasted both another and its gradients has raised an error, which the program caught.
        self._update_depth -= self._open_updates
        self._open_updates = 0
        self.graphs.hold_backward |= self.graphs.capturing
        self.graphs.when_run(self._backward_began)
        self._as_one_pass(original, tensors, *args, **kwargs)  # Checkpointed layers run forward again in here.
        self._backward_passes += 1
        self._ready_optimizer = None
        if not self._passive and _is_scalar(tensors):
            self.loss = tensors.detach() if self._unscaled_loss is None else self._unscaled_loss
        self._unscaled_loss = None
        if not self._has_optimizer or self._updates_are_compiled:
            if self._tells_of_gradients:
                weights = [weight for model in self._models.values() for weight in model.parameters()]
                self._gradients_ready(weights or weights_behind(tensors))
            self.graphs.end_step()

    def _scale(self, original: Any, scaler: Any, outputs: Any) -> Any:
        """Keep the loss as it was before the scaler multiplied it."""
        if not self._passive and _is_scalar(outputs):
            self._unscaled_loss = outputs.detach()
        return original(scaler, outputs)

    # Updates

    def _optimizer_built(self, _: builders.Construction) -> None:
        self._has_optimizer = True
        if self._updates_are_compiled:
            self._updates_are_compiled = False
            self._update_depth = self._open_updates = 0

    def _update_hook(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Make a hook for all optimizers. In a user's own job it stays out of a compiled update, and breaks no graph.

        Each backward pass then ends a step.
        """
        if not self._passive:
            return hook
        shielded = shield.callback(hook)

        def unless_compiled(optimizer: Any, args: Any, kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                self._updates_are_compiled = True
                return None
            return shielded(optimizer, args, kwargs)

        return unless_compiled

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Emit `GradientsReady` now, or after the closure if `step` has one. Return the arguments for `step`."""
        self._update_depth += 1
        if self._update_depth > 1:  # Subclasses and wrapping optimizers come through here twice.
            return args, kwargs
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if self._passive or not callable(closure):
            self._optimizer_ready(optimizer)
            return args, kwargs

        def closure_then_announce() -> Any:
            loss = closure()
            self._optimizer_ready(optimizer)
            return loss

        return args[:1], kwargs | {"closure": closure_then_announce}

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        """End the step if this is the optimizer that marks steps, or if that one has long been unused."""
        self._leave_update()
        if self._update_depth or self._updates_are_compiled:
            return
        self._ready_optimizer = None
        lead = self._lead_optimizer()
        is_lead = lead is None or lead is optimizer
        if not is_lead:
            self.counter.updated()
            self._updates_by_others[id(optimizer)] += 1
        if is_lead or self._updates_by_others[id(optimizer)] > MAX_STEPS_OF_OTHERS:
            self._lead_optimizer = weakref.ref(optimizer)
            self._updates_by_others.clear()
            self.graphs.end_step()

    def _leave_update(self) -> None:
        self._update_depth = self._open_updates = max(0, self._update_depth - 1)

    def _unscale(self, original: Any, scaler: Any, optimizer: Any) -> None:
        self._optimizer_ready(optimizer)  # If a listener syncs the gradients, all ranks must find the same overflows.
        original(scaler, optimizer)

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Count a step even if the scaler skips the update."""
        self._before_update(optimizer, (), {})
        result = original(scaler, optimizer, *args, **kwargs)
        self._after_update(optimizer)
        return result

    def _deepspeed_step(self, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Count the engine's steps. It calls its optimizer once for each parameter group, or not at all."""
        updates = engine.is_gradient_accumulation_boundary()
        self._update_depth += 1
        result = original(engine, *args, **kwargs)
        self._leave_update()
        if updates:
            if self._tells_of_gradients:
                self._gradients_ready(list(engine.module.parameters()))
            self.graphs.end_step()
        return result

    def _optimizer_ready(self, optimizer: Any) -> None:
        """Announce an optimizer's gradients, once between a backward pass and its update."""
        if self._ready_optimizer is not optimizer and self._tells_of_gradients:
            self._ready_optimizer = optimizer
            self._gradients_ready([weight for group in optimizer.param_groups for weight in group["params"]])

    @property
    def _tells_of_gradients(self) -> bool:
        return self._in_first_steps or not self._passive

    def _gradients_ready(self, weights: list[Any]) -> None:
        trainable = {id(weight): weight for weight in weights if weight.requires_grad}
        if not self._passive:
            self.weights |= trainable
        self._in_first_steps = self._is_early()
        if self._in_first_steps:
            self.splitting.look_at(self._models.values(), trainable.values())
        events.emit(events.GradientsReady(list(trainable.values())))

    def _announce_steps(self, steps: int) -> None:
        self._steps += steps
        count = self.counter.take(generates=self._generation.goes_on)
        events.emit(events.Stepped(count, steps, self._generation.end_step()))

    def _step_marked(self, _samples: int) -> None:
        self._marked_steps += 1

    def _is_early(self) -> bool:
        return max(self._steps, self._marked_steps) < FIRST_STEPS


def _is_scalar(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.numel() == 1)
