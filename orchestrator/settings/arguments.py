"""The arguments of trainers, loaders, optimizers and wrappers that differ from the defaults in their signatures."""

import contextlib
import dataclasses
import enum
import inspect
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator.entry_points import Layer
from orchestrator.hooks import builders, events
from orchestrator.hooks.builders import Builder, Construction, defaults_of
from orchestrator.hooks.origins import CallSpan, Origin
from orchestrator.patching import is_patched, on_import
from orchestrator.secrets import shown
from orchestrator.settings.places import Places, callee_at
from orchestrator.spec.setting import Plain, Setting, SettingKey
from orchestrator.trial.frames import current_stack, is_users

WRAPPERS = (builders.DDP, builders.FSDP1, builders.LIGHTNING_DDP)
_TRAINERS = (
    builders.LIGHTNING_TRAINER,
    builders.FABRIC,
    builders.HUGGING_FACE_TRAINER,
    builders.ACCELERATOR,
    builders.KERAS_COMPILE,
    builders.KERAS_FIT,
)
_KNOWN_LIBRARIES = {
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate", "deepspeed"),
    *("tensorflow", "keras", "tf_keras", "orchestrator"),
}
_SAYS_WHAT_THE_JOB_IS = re.compile(
    r"batch_size|accumul|steps_per_epoch|^(max_|min_|num_|num_train_|initial_)?(epochs?|steps|time)$|^limit_|warmup"
    r"|(^|_)(seed|shuffle|drop_last|devices?|nodes|rank|cpu|accelerator|mesh|group|dir|path|name|id|url|token)(_ids)?$"
    r"|(^|_)(x|y|data|dataset|model|module|args|optimizers?|loss|collator|class|tokenizer)$"
)
"""Arguments for the data, the length of the run, its devices and its files. Resetting one could only waste a trial."""
_NEED_WORKERS = ("prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout")
"""A `DataLoader` refuses these without workers, so they are reset with `num_workers`."""
_WORD = re.compile(r"[\w.:-]{1,60}")


@dataclass(frozen=True)
class _Given:
    called: str
    value: Any
    default: Any
    span: CallSpan | None


class Arguments:
    """Notes each argument that differs from its default, and puts those that `resets` names back to it."""

    def __init__(self, resets: Collection[SettingKey]) -> None:
        self._resets = [key for key in resets if key.kind == "argument"]
        self._given: dict[SettingKey, _Given] = {}
        self._noted: set[Origin] = set()
        self._has_looked_at_loop = False
        self.loader: tuple[int, CallSpan | None] = (0, None)
        """The workers of the loader that has most, and the call that built it."""

        # A library that has no `Builder` is named by the key itself.
        others = [Builder(owner, owner) for owner in {key.owner for key in self._resets} if ":" in owner]
        for builder in (*WRAPPERS, *_TRAINERS, builders.LOADER, *others):
            builder.before(Layer.TUNING, self._called)
        on_import("torch.distributed.fsdp", self._follow_fsdp2)
        builders.ANY_OPTIMIZER.before(Layer.TUNING, self._optimizer_built)
        builders.TRAINING_ARGUMENTS.before(Layer.TUNING, self._dataclass_built)
        events.subscribe(events.Stepped, self._look_at_loop)

    def settings(self, places: Places) -> Iterator[Setting]:
        """Yield the arguments that the user chose. Those that a library passes on its own account are left out."""
        for key, given in self._given.items():
            name, _, item = key.name.partition(":")
            is_users_call = callee_at(given.span) == given.called
            where = places.of_argument(name, _plain(given.value), given.span)
            if not where and is_users_call:
                where = places.of_call(given.span)
            if where:
                yield Setting(
                    key,
                    name=item or name,
                    text=f"{item} in {name}" if item else f"{name}={_spelled(name, given.value)}",
                    where=where,
                    default=_plain(given.default),
                    called=given.called,
                    call=places.call(given.span) if given.span and is_users_call else None,
                    turns_off=_is_off(given.value),
                    facts={"is_item": bool(item)},
                )

    def _follow_fsdp2(self, fsdp: Any) -> None:
        if hasattr(fsdp, "fully_shard"):
            builders.FSDP2.before(Layer.TUNING, self._called)

    def _called(self, construction: Construction) -> None:
        owner, given, defaults = construction.origin.kind, construction.given, construction.defaults
        is_loader = owner == builders.LOADER.kind
        if is_loader and (given.get("num_workers") or 0) > self.loader[0]:
            self.loader = (given["num_workers"], construction.origin.span)
        # A loader's objects are its data set, sampler and collate function, which make the job what it is.
        values = {name: value for name, value in given.items() if _is_plain(value) or not is_loader}
        if construction.origin not in self._noted:  # A trainer's copy of a loader spells out what the user left open.
            self._noted.add(construction.origin)
            self._note(owner, construction.called, values, defaults, construction.origin.span)

        changes = self._changes(owner, given, defaults)
        if is_loader and "num_workers" in changes:
            changes |= {name: defaults[name] for name in _NEED_WORKERS}
        for name, value in changes.items():
            construction.set_argument(name, value)

    def _optimizer_built(self, construction: Construction) -> None:
        """Every optimizer hands its options to the base class in one dict, which stands for its own arguments."""
        options = construction.given.get("defaults") or {}
        defaults = defaults_of(type(construction.instance).__init__)
        owner = construction.origin.kind
        # Its numbers are hyperparameters, even where they are whole.
        flags = {name: value for name, value in options.items() if isinstance(value, bool)}
        self._note(owner, construction.called, flags, defaults, construction.origin.span)
        options.update(self._changes(owner, options, defaults))

    def _dataclass_built(self, construction: Construction) -> None:
        """Hugging Face's arguments are by now the fields of their object, however they were parsed."""
        arguments, owner = construction.instance, construction.origin.kind
        defaults = _field_defaults(arguments)
        self._note(owner, construction.called, vars(arguments), defaults, construction.origin.span)
        for name, value in self._changes(owner, vars(arguments), defaults).items():
            setattr(arguments, name, value)

    def _look_at_loop(self, _: events.Stepped) -> None:
        """Note the arguments of a trainer from a library that we do not know, which is on the stack as a step ends.

        They are those of the functions that run the loop, and what their object and its configs have kept of theirs.
        """
        if self._has_looked_at_loop:
            return
        self._has_looked_at_loop = True
        for frame in current_stack():
            module = frame.f_globals.get("__name__", "")
            if not _is_other_library(module):
                continue
            self._note_function(module, frame.f_code.co_qualname, frame.f_locals)
            holders = [frame.f_locals.get("self"), *filter(dataclasses.is_dataclass, frame.f_locals.values())]
            holders += filter(dataclasses.is_dataclass, _attributes(holders[0]).values())
            for holder in holders:
                kind = type(holder)
                if _is_other_library(kind.__module__) and not is_patched(getattr(kind, "__post_init__", None)):
                    self._note_function(kind.__module__, f"{kind.__qualname__}.__init__", _attributes(holder))

    def _note_function(self, module: str, path: str, values: Mapping[str, Any]) -> None:
        function: Any = sys.modules.get(module)
        for part in path.split("."):
            function = inspect.getattr_static(function, part, None)
        if inspect.isfunction(function) and not is_patched(function):
            plain = {name: value for name, value in values.items() if _is_plain(value)}
            self._note(f"{module}:{path}", path.removesuffix(".__init__"), plain, defaults_of(function), None)

    def _note(
        self, owner: str, called: str, values: Mapping[str, Any], defaults: Mapping[str, Any], span: CallSpan | None
    ) -> None:
        """Keep each value that is not its default and could be a choice of speed. Of a list, keep each item."""
        is_wrapper = any(owner == wrapper.kind for wrapper in WRAPPERS)
        for name, default in defaults.items():
            value = values.get(name, default)
            if name.startswith("_") or _SAYS_WHAT_THE_JOB_IS.search(name) or _is_same(value, default):
                continue
            if isinstance(value, float) and not is_wrapper and not name.endswith(("_steps", "_interval")):
                continue  # A rate, a weight or a limit, which is there for what it does to training.
            note = partial(_Given, called, default=default, span=span)
            if _is_plain(value) or _is_librarys(value):
                self._given.setdefault(SettingKey("argument", owner, name), note(value))
            elif isinstance(value, list | tuple):
                for item in filter(_item_name, value):
                    self._given.setdefault(SettingKey("argument", owner, f"{name}:{_item_name(item)}"), note(item))

    def _changes(self, owner: str, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the new values of one call's arguments: the default, or a list without one of its items."""
        changes: dict[str, Any] = {}
        for key in self._resets:
            name, _, item = key.name.partition(":")
            if key.owner != owner or name not in defaults:
                continue
            value = changes.get(name, values.get(name))
            if not item:
                changes[name] = defaults[name]
            elif isinstance(value, list | tuple):
                changes[name] = [each for each in value if _item_name(each) != item]
        return changes


def _field_defaults(instance: Any) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(instance):
        if field.init and field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.init and field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults


def _attributes(holder: Any) -> dict[str, Any]:
    """Return an object's attributes, with private ones under their public names."""
    return {name.lstrip("_"): value for name, value in getattr(holder, "__dict__", {}).items()}


def _is_library(module: str) -> bool:
    """Return whether a module is neither the user's nor Python's own."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return bool(file) and not is_users(str(file)) and module.partition(".")[0] not in sys.stdlib_module_names


def _is_other_library(module: str) -> bool:
    return _is_library(module) and module.partition(".")[0] not in _KNOWN_LIBRARIES


def _is_plain(value: Any) -> bool:
    """Return whether a value is a number, a flag or a single word. Longer text is a path or a name."""
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value))
    return isinstance(value, bool | int | float | enum.Enum | None)


def _is_librarys(value: Any) -> bool:
    """Return whether a value is an object of a library's. One of the user's own is code, and its lines are sampled."""
    return _is_library(type(value).__module__)


def _item_name(item: Any) -> str:
    """Name an item of a list, such as a callback or a tracker, or return nothing if it is no setting."""
    if isinstance(item, str) and _is_plain(item):
        return re.sub(r"\W", "_", item)
    return type(item).__name__ if _is_librarys(item) else ""


def _is_same(value: Any, default: Any) -> bool:
    with contextlib.suppress(Exception):  # An array has no one answer.
        return value is default or bool(value == default)
    return False


def _is_off(value: Any) -> bool:
    return _is_plain(value) and _plain(value) in (False, None, "no", "none", "off")


def _plain(value: Any) -> Plain:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str) else value.name
    return value if isinstance(value, bool | int | float | str) else None


def _spelled(name: str, value: Any) -> str:
    return repr(shown(name, _plain(value))) if _is_plain(value) else f"{type(value).__name__}(...)"
