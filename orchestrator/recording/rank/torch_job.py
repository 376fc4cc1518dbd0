"""The recorder's PyTorch side."""

import gc
import os
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from inspect import signature
from types import CodeType, FunctionType
from typing import Any

import torch
import torch.distributed as dist

from orchestrator import shield
from orchestrator.entry_points import INIT_PROCESS_GROUP, Layer
from orchestrator.frameworks.torch.devices import DEVICE_TYPE, device_module, weigh
from orchestrator.hooks import builders, events
from orchestrator.hooks.torch import private
from orchestrator.hooks.torch.loaders import settings_of
from orchestrator.hooks.torch.steps import TorchObserver
from orchestrator.patching import on_import
from orchestrator.recording.format import StepRow
from orchestrator.recording.rank.device_steps import DeviceSteps
from orchestrator.recording.rank.recorder import Recorder, Side
from orchestrator.recording.rank.tracer import Tracer
from orchestrator.spec.profile import Place
from orchestrator.trial.frames import PACKAGE, current_stack

_STEPS_BEFORE_SYNCS_ARE_COUNTED = 1


class TorchSide(Side):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._observer = TorchObserver(passive=True)
        self._tracer = Tracer()
        self._device_steps: DeviceSteps | None = None
        self._model_facts: dict[str, Any] = {}
        self._has_trained = False
        self._loader_settings: dict[Any, dict[str, Any]] = {}
        """By the call that built the loader."""
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._syncs: Counter[Place] = Counter()
        """By line, the backward passes of one early step in which DDP synced the gradients."""

        shield.state.is_compiling = torch.compiler.is_compiling
        on_import(private.COMPILER, _hide_from_compiler)
        if dist.is_available():
            INIT_PROCESS_GROUP.intercept(Layer.OBSERVE, self._init_process_group)
        builders.LOADER.after(Layer.OBSERVE, self._loader_built)
        builders.DDP.after(Layer.OBSERVE, lambda built: self._wrappers.add(built.instance))
        events.subscribe(events.GradientsReady, self._weights_seen)
        events.subscribe(events.TrainingPass, self._pass_began)
        events.subscribe(events.InferencePass, lambda _: self._tracer.pass_began(trains=not recorder.validates))
        events.subscribe(events.GenerationBegan, lambda _: self._tracer.pass_began(trains=False))
        events.subscribe(events.BackwardBegan, self._backward_began)

    def is_training(self) -> bool:
        return self._has_trained

    def facts(self) -> dict[str, Any]:
        splitting, counter = self._observer.splitting, self._observer.counter
        facts = self._model_facts | {
            "backend": splitting.backend,
            "tensor_parallel": splitting.tensor_parallel,
            "pipeline_parallel": splitting.pipeline_parallel,
            "precision": counter.precision,
            "first_batch": counter.digest,
            "threads": torch.get_num_threads(),
        }
        if dist.is_available() and dist.is_initialized():
            facts |= _place(dist.get_rank(), dist.get_world_size())
        return facts | self._facts_of_lines()

    def catch_up(self) -> None:
        has_optimizer = any(issubclass(type(thing), torch.optim.Optimizer) for thing in gc.get_objects())
        self._observer.start_over(has_optimizer)

    def opened(self) -> None:
        self._observer.adopt_process()
        self._device_steps = None
        self._model_facts = {}
        self._syncs.clear()

    def step_ended(self, row: StepRow, keep: Callable[[StepRow], None]) -> None:
        if self._device_steps is None:
            keep(row)
            return
        self._device_steps.step_ended(row, keep)
        order, scribe = self._recorder.order, self._recorder.scribe
        if order and order.traces and scribe and not self._observer.graphs.hold_backward:
            self._tracer.step_ended(scribe, order.folder)

    def closing(self, keep: Callable[[StepRow], None]) -> None:
        self._tracer.give_up()
        if self._device_steps:
            self._device_steps.close(keep)

    def _facts_of_lines(self) -> dict[str, Any]:
        """Return the lines at which DDP syncs, and the one that built the training loader if there is just one."""
        scribe = self._recorder.scribe
        if scribe is None:
            return {}
        sampler = scribe.sampler
        facts: dict[str, Any] = {
            "syncs": [(sampler.named(file), line, calls) for (file, line), calls in self._syncs.items()]
        }
        origins = [source[1] for source in self._recorder.feeders if isinstance(source, tuple)]
        if len(origins) == 1 and origins[0] in self._loader_settings:
            file, line = origins[0].place
            sampler.wanted_lines.append((file, line))
            facts["loader"] = {"at": (sampler.named(file), line), "settings": self._loader_settings[origins[0]]}
        return facts

    def _loader_built(self, construction: builders.Construction) -> None:
        if construction.origin.span:
            self._loader_settings[construction.origin] = settings_of(construction.instance)

    def _init_process_group(self, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Open the rank's file before it meets the others, since a job often hangs just there."""
        given = signature(proceed).bind(*args, **kwargs).arguments
        rank, size = given.get("rank", -1), given.get("world_size", -1)
        if rank < 0 or size < 0:
            rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self._recorder.open(_place(int(rank), int(size)))
        return proceed(*args, **kwargs)

    def _weights_seen(self, event: events.GradientsReady) -> None:
        """Learn the model's size and device, in the first steps."""
        self._has_trained = True
        sizes = self._observer.splitting.unsharded_sizes()
        trained = weigh(event.weights, None)
        parameters = sum(count for count, _ in sizes) or trained.parameters or 0
        size_bytes = sum(count * width for count, width in sizes) or trained.gradient_bytes
        if parameters < self._model_facts.get("parameters", 0):  # Of several optimizers' weights, the most.
            return
        self._model_facts |= {"parameters": parameters, "gradient_bytes": size_bytes}
        device = next((weight.device for weight in event.weights if weight.device.type == DEVICE_TYPE), None)
        if device is not None and self._device_steps is None:
            self._device_steps = DeviceSteps(device)
            self._model_facts["gpu"] = device_module.get_device_name(device)

    def _pass_began(self, _: events.TrainingPass) -> None:
        self._tracer.pass_began(trains=True)
        if self._device_steps:
            self._device_steps.pass_began()

    def _backward_began(self, _: events.BackwardBegan) -> None:
        self._has_trained = True
        scribe = self._recorder.scribe
        if scribe and scribe.steps_ended == _STEPS_BEFORE_SYNCS_ARE_COUNTED:
            is_synced = any(ddp.require_backward_grad_sync for ddp in self._wrappers)
            if is_synced and scribe.processes > 1:
                self._syncs[scribe.sampler.reader.blamed_line(list(current_stack()))] += 1
        if self._device_steps:
            self._device_steps.backward_began()


def _place(rank: int, size: int) -> dict[str, int]:
    return {"rank": rank, "processes": size, "workers": size}


def _hide_from_compiler(_: Any) -> None:
    """Keep `torch.compile` from compiling our hooks where a graph breaks at one.

    All layers share the code of one hook, which would soon be compiled too often. The compiler would then give up on
    all that it calls, and leave the user's model slower than without us.
    """
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "orchestrator":
            for code in _codes_in(module):
                private.never_compile(code)


def _codes_in(module: Any) -> Iterator[CodeType]:
    """Yield the code of our functions and methods in a module, and of the functions inside those."""
    members = list(vars(module).values())
    for member in list(members):
        if isinstance(member, type) and member.__module__ == module.__name__:
            members += vars(member).values()
    functions = [member.fget if isinstance(member, property) else member for member in members]
    codes = [function.__code__ for function in functions if isinstance(function, FunctionType)]
    while codes:
        code = codes.pop()
        if code.co_filename.startswith((PACKAGE, "<string>")):  # The second is a dataclass's.
            yield code
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
