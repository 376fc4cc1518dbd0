"""Global switches that slow all of training once they are on. An experiment leaves out the call that turns one on."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.accelerators import ACCELERATOR
from orchestrator.entry_points import INIT_PROCESS_GROUP, Layer
from orchestrator.hooks.origins import CallSpan, users_call
from orchestrator.patching import around, on_import
from orchestrator.settings.places import Places, callee_at, entered_call
from orchestrator.spec.setting import Setting, SettingKey


@dataclass(frozen=True)
class Switch:
    """A library function that turns a mode on, unless its first argument says off."""

    name: str
    reference: str
    word: str
    """What the name of a function or a trainer's argument holds, if it leads here."""
    debugging: bool = False


SWITCHES = (
    Switch("detect_anomaly", "torch:set_anomaly_enabled", "anomaly", debugging=True),
    Switch("sync_debug_mode", "torch:cuda.set_sync_debug_mode", "sync_debug", debugging=True),
    Switch("debug_level", "torch:distributed.set_debug_level", "debug_level", debugging=True),
    Switch("record_memory_history", "torch:cuda.memory._record_memory_history", "memory_history"),
    Switch("deterministic_algorithms", "torch:use_deterministic_algorithms", "determin"),
    Switch("compiler_stance", "torch:compiler.set_stance", "stance"),
    Switch("check_numerics", "tensorflow:debugging.enable_check_numerics", "numerics", debugging=True),
    Switch("log_device_placement", "tensorflow:debugging.set_log_device_placement", "placement", debugging=True),
    Switch("run_functions_eagerly", "tensorflow:config.run_functions_eagerly", "eager"),
    Switch("data_debug_mode", "tensorflow:data.experimental.enable_debug_mode", "debug_mode"),
    Switch("op_determinism", "tensorflow:config.experimental.enable_op_determinism", "determin"),
    Switch("tracemalloc", "tracemalloc:start", "start"),
    Switch("gc_debug", "gc:set_debug", "set_debug", debugging=True),
)
_SLOWER_BACKEND_FLAGS = {"deterministic": True, "enabled": False}
"""The values of the flags in `torch.backends` that rule out fast kernels."""
_TRANSPORT = SettingKey("transport", "torch", "backend")


class Switches:
    """Notes where each switch is turned on, and leaves those that `resets` names off."""

    def __init__(self, resets: Collection[SettingKey], on_gpu: bool) -> None:
        self._resets = resets
        self._on_gpu = on_gpu
        self._turned_on: dict[Switch, CallSpan | None] = {}
        self._flags: dict[str, tuple[str, CallSpan | None]] = {}
        self._gloo_chosen_at: CallSpan | None = None
        for switch in SWITCHES:
            on_import(switch.reference.partition(":")[0], partial(self._hook, switch))
        on_import("torch.backends", lambda module: around(module.ContextProp, "__set__", self._flag_set))
        if on_gpu:
            INIT_PROCESS_GROUP.intercept(Layer.TUNING, self._group_made)

    def added_to(self, arguments: list[Setting], places: Places) -> list[Setting]:
        """Return these settings and the switches. One that a trainer turns on is known by that trainer's argument."""
        settings = list(arguments)
        for switch, turned_on_at in self._turned_on.items():
            span = entered_call(turned_on_at, switch.word) or turned_on_at
            is_users_call = switch.word in callee_at(span)
            behind = [each for each in arguments if switch.word in each.name and not each.turns_off]
            if behind and not is_users_call:
                settings[settings.index(behind[0])] = replace(behind[0], debugging=switch.debugging, suspicion=1.0)
                arguments = [each for each in arguments if each is not behind[0]]
                continue
            in_full = switch.reference.replace(":", ".")
            function = callee_at(span) if is_users_call else in_full
            setting = Setting(
                _key(switch.name),
                switch.name,
                text=f"{in_full if in_full.endswith(f'.{function}') else function}()",
                where=places.of_call(span),
                default=False,
                called=function,
                call=places.call(span) if span and is_users_call else None,
                debugging=switch.debugging,
                suspicion=1.0,
            )
            settings.append(setting)
        return [*settings, *self._others(places)]

    def _others(self, places: Places) -> Iterator[Setting]:
        for name, (text, span) in self._flags.items():
            yield Setting(_key(name), name, text, places.of_call(span), suspicion=1.0)
        if self._gloo_chosen_at:
            where = places.of_call(self._gloo_chosen_at)
            yield Setting(_TRANSPORT, "backend", "backend='gloo'", where, ACCELERATOR.collective_library, suspicion=1.0)

    def _hook(self, switch: Switch, module: Any) -> None:
        *parents, name = switch.reference.partition(":")[2].split(".")
        owner = module
        for parent in parents:
            owner = getattr(owner, parent, None)
        if hasattr(owner, name):  # Not every version has each.
            around(owner, name, partial(self._called, switch))

    def _called(self, switch: Switch, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        mode = next(iter([*args, *kwargs.values()]), True)
        if mode and str(mode).rpartition(".")[2].lower() not in ("off", "default"):
            if _key(switch.name) in self._resets:
                return None
            if switch not in self._turned_on:
                self._turned_on[switch] = users_call()
        return original(*args, **kwargs)

    def _flag_set(self, original: Any, descriptor: Any, module: Any, value: Any) -> None:
        """Follow an assignment such as `torch.backends.cudnn.deterministic = True`."""
        flag = next((name for name, each in vars(type(module)).items() if each is descriptor), "")
        library = getattr(module, "__name__", "").rpartition(".")[2]
        in_use = (library == "mkldnn") != self._on_gpu
        if in_use and flag in _SLOWER_BACKEND_FLAGS and _SLOWER_BACKEND_FLAGS[flag] == value:
            name = f"{library}_{flag}"
            if _key(name) in self._resets:
                return
            self._flags.setdefault(name, (f"torch.backends.{library}.{flag} = {value}", users_call()))
        original(descriptor, module, value)

    def _group_made(self, proceed: Any, /, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Follow the choice of gloo for GPUs, whose tensors it takes through the host's memory."""
        if backend == "gloo":
            self._gloo_chosen_at = users_call()
            if _TRANSPORT in self._resets:
                backend = f"cpu:gloo,{ACCELERATOR.torch_device_type}:{ACCELERATOR.collective_library}"
        return proceed(backend, *args, **kwargs)


def _key(name: str) -> SettingKey:
    return SettingKey("switch", "global", name)
