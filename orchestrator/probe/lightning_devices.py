"""Makes sure that a Lightning script believes in the trial's number of devices.

Many scripts work out their batch or strategy from that number, so it is not enough to tell Lightning. A flag such as
`--devices` is set as the script parses it. If the script still computes with another number, the trial stops.
"""

import argparse
import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.hooks import builders, call_source, origins
from orchestrator.patching import around
from orchestrator.probe.steps import Probe
from orchestrator.spec.note import Note
from orchestrator.trial.frames import PACKAGE, current_stack

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_ALL_DEVICES = (None, "auto", -1, "-1")
_ONLY_SHOW = ("print", "pprint", "format", "str", "info", "debug", "warning", "log")


class DeviceCount:
    """Sets the script's own flags for its devices and nodes, and checks the numbers that it then gives Lightning."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._counts = {"devices": probe.local_size, "num_devices": probe.local_size, "num_nodes": probe.process.nodes}
        self._flags: dict[str, str] = {}
        """Every flag that the script has declared, by the name that it reads the value under."""
        # jsonargparse, which Lightning's own command line uses, overrides the public methods.
        around(argparse.ArgumentParser, "_parse_known_args", self._parse)

    def _parse(self, original: Any, parser: Any, /, *args: Any, **kwargs: Any) -> Any:
        namespace, unknown = original(parser, *args, **kwargs)
        if sys.modules.keys().isdisjoint(_PACKAGES):
            return namespace, unknown
        for action in parser._actions:  # noqa: SLF001
            if not action.option_strings or action.nargs is not None:
                continue
            name = action.dest.rpartition(".")[2]
            flag = self._flags[name] = max(action.option_strings, key=len)
            value = getattr(namespace, action.dest, None)
            count = self._counts.get(name)
            if count and str(value) != str(count) and _is_count(value):
                as_typed = count if isinstance(value, int) else (action.type or str)(str(count))
                action(parser, namespace, as_typed, flag)
                self._probe.note(Note("probe.flag_set", flag=flag, count=count))
        return namespace, unknown

    def check(self, trainer: builders.Construction) -> None:
        """Stop the trial if the script asks Lightning for other workers than the trial's, and computes with that."""
        devices, nodes = trainer.kwargs.get("devices"), int(trainer.kwargs.get("num_nodes") or 1)
        if devices in _ALL_DEVICES:
            return
        workers = self._probe.process.world_size
        asked = _how_many(devices) * nodes
        span = _calling_span()
        use = next(_uses_of_count(span), None) if span and asked != workers else None
        if use is None:
            return
        file, line, names = use
        flags = [flag for name, flag in self._flags.items() if name in names]
        if flags:
            way_out = f"Put `{flags[0]} {{workers}}` in the script line."
        else:
            way_out = "Put {workers} in the script line, where it takes that count."
        mismatch = f"the script's device count is {asked}, where this trial has {workers}"
        self._probe.refuse(InputError(f"{mismatch}, and {Path(file).name}:{line} computes with it. {way_out}"))


def _is_count(value: Any) -> bool:
    """Return whether a flag's value is a number of devices. Neither 0 nor `0,1` is: they pick devices."""
    return value in _ALL_DEVICES or (str(value).isdigit() and int(value) > 0)


def _how_many(devices: Any) -> int:
    """Count the devices in any of Lightning's forms: `2`, `"2"`, `"0,1"` or `[0, 1]`."""
    if isinstance(devices, str):
        return int(devices) if devices.strip().isdigit() else len(devices.strip(", ").split(","))
    return devices if isinstance(devices, int) else len(devices)


def _calling_span() -> origins.CallSpan | None:
    """Return where Lightning is being called from. That may be an installed program, as litgpt is."""
    for frame in current_stack():
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in (*_PACKAGES, "hydra", "jsonargparse") and not frame.f_code.co_filename.startswith(PACKAGE):
            return origins.span_of(frame)
    return None


def _uses_of_count(span: origins.CallSpan) -> Iterator[tuple[str, int, set[str]]]:
    """Yield the file and line of each other use of the call's `devices`, with the names that the count goes by."""
    tree = call_source.tree_of(span.file)
    call = call_source.call_at(span)
    given = [keyword.value for keyword in call.keywords if keyword.arg == "devices"] if call else []
    names = call_source.names_behind(given, tree) if given else {"devices"}  # It may be among `**settings`.
    passing_on = {*given, *call_source.assignments_to(names, tree)}
    # The functions and modules on its way, such as `int` and `torch.cuda`, have other uses.
    helpers = [node.func for value in passing_on for node in ast.walk(value) if isinstance(node, ast.Call)]
    names -= {name for helper in helpers for name in ast.unparse(helper).split(".") if name != "device_count"}
    for file in dict.fromkeys([span.file, *sorted(call_source.users_files())]):
        for node in _computed_with(call_source.tree_of(file), passing_on):
            name = call_source.name_of(node)
            if name in names and (file == span.file or not isinstance(node, ast.Name)):
                yield file, node.lineno, names


def _computed_with(node: ast.AST, skipped: set[ast.expr]) -> Iterator[ast.expr]:
    """Yield the named values that code reads, less those that it only prints, or only tells from zero."""
    match node:
        case _ if node in skipped:
            return
        case ast.JoinedStr() | ast.Compare(comparators=[ast.Constant(0 | None)]):
            return
        case ast.Call(function) if call_source.name_of(function) in _ONLY_SHOW:
            return
        case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()) | ast.Subscript(ctx=ast.Load()):
            if call_source.name_of(node):
                yield node
                return
    for child in ast.iter_child_nodes(node):
        is_bare_test = child is getattr(node, "test", None) and call_source.name_of(child)
        if not is_bare_test:
            yield from _computed_with(child, skipped)
