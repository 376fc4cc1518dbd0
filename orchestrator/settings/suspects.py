"""Asks a step's call tree how much time each setting could answer for, so that only likely ones cost a trial.

No list says what a setting does. It is near the time that runs under a library's test of it (`if self.log_norms:`), the
time in library functions that are named like it, and the phase of the step that the object which takes it works in.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from orchestrator.hooks import builders
from orchestrator.hooks.call_source import name_of, tree_of
from orchestrator.settings.arguments import WRAPPERS
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.spec.setting import Setting, SettingKey, SettingsSeen
from orchestrator.trial.trial import Outcome

_SLOWS_EVERY_CALL = re.compile(r"debug|anomal|profil|eager|determin")
"""The cost of such a mode is spread over the whole tree, which so cannot point at it."""
_COMMON_WORDS = {"step", "steps", "every", "enable", "use", "num", "max", "per", "run", "train", "model", "strategy"}
_STEM = 5


def of_trial(outcomes: Sequence[Outcome], stacks: Sequence[Stack]) -> SettingsSeen:
    """Join the settings that the ranks of a profile saw, and order them by their suspicion."""
    ranks: list[tuple[str, SettingsSeen]] = [(rank.process.node, rank.report.settings) for rank in outcomes]
    workers = outcomes[0].process.trial.resources.workers
    first_node, first = ranks[0]
    settings: dict[SettingKey, Setting] = {}
    for _, seen in ranks:
        settings = {setting.key: setting for setting in seen.settings} | settings
    for key in [key for key in settings if key.kind == "parameters"]:  # What any rank trains is trained.
        if not all(key in (setting.key for setting in seen.settings) for _, seen in ranks):
            del settings[key]

    tree = _Tree(stacks, tuple(first.import_path), workers)
    weighed = [replace(setting, suspicion=setting.suspicion or tree.near(setting)) for setting in settings.values()]
    weighed.sort(key=lambda setting: (not setting.debugging, -setting.suspicion, setting.key))

    uses = [seen.core_use for node, seen in ranks if node == first_node and seen.core_use]
    if not uses:
        return SettingsSeen(weighed)
    on_node = replace(uses[0], busy=sum(use.busy for use in uses), processes=sum(use.processes for use in uses))
    return SettingsSeen(weighed, on_node)


class _Tree:
    def __init__(self, stacks: Sequence[Stack], import_path: tuple[str, ...], workers: int) -> None:
        self._stacks = stacks
        self._import_path = import_path
        self._workers = workers
        in_passes = (stack for stack in stacks if stack.phase != "other")
        self._on_way_to_training = {(frame.file, frame.function) for stack in in_passes for frame in stack.frames}
        self._step_s = sum(stack.time_s for stack in stacks) or 1.0

    def near(self, setting: Setting) -> float:
        """Return the share of the step that an argument may answer for."""
        if setting.key.kind != "argument":
            return 0.0
        if _SLOWS_EVERY_CALL.search(setting.name.lower()) and not setting.turns_off:
            return 1.0
        by_name = 0.0
        if not setting.turns_off:  # What is off has no code of its own to be seen in.
            by_name = self._share(stack for stack in self._stacks if self._leads_to(setting.name, stack))
        return max(by_name, self._owners_phase(setting.key.owner))

    def _owners_phase(self, owner: str) -> float:
        if owner == builders.LOADER.kind:
            return self._phase("data")
        if owner == builders.ANY_OPTIMIZER.kind:
            return self._phase("optimizer")
        if self._workers > 1 and owner in (builders.FSDP2.kind, *(wrapper.kind for wrapper in WRAPPERS)):
            return self._phase("sync") + self._phase("backward") / 2  # Much of the sync hides in the backward pass.
        return 0.0

    def _phase(self, phase: str) -> float:
        return self._share(stack for stack in self._stacks if stack.phase == phase)

    def _share(self, stacks: Iterable[Stack]) -> float:
        return sum(stack.time_s for stack in stacks) / self._step_s

    def _leads_to(self, name: str, stack: Stack) -> bool:
        """Return whether a stack runs under a test of this name, or through library code that is named like it."""
        for frame in stack.frames:
            if frame.library and name in _tested_at(frame.file, frame.line, self._import_path):
                return True
        own_words = _words(name) - _COMMON_WORDS
        # Further out, a library's frames only lead to the user's code, and hold time that is not theirs. But those that
        # lead to nothing but overhead, such as a logger or a callback, decide how often it runs.
        frames = list(takewhile(lambda frame: frame.library, reversed(stack.frames)))
        libraries = (frame for frame in stack.frames if frame.library)
        frames += [frame for frame in libraries if (frame.file, frame.function) not in self._on_way_to_training]
        return any(_are_alike(ours, theirs) for frame in frames for theirs in _named(frame) for ours in own_words)


@cache
def _tested_at(file: str, line: int, import_path: tuple[str, ...]) -> frozenset[str]:
    """Return the names in the `if` and `with` statements that enclose a line of a library, without underscores."""
    names: set[str] = set()
    for first, last, tests in _blocks(file, import_path):
        if first <= line <= last:
            names |= {name.lstrip("_") for test in tests for name in _read_in(test)}
    return frozenset(names)


def _read_in(node: ast.AST) -> Iterator[str]:
    """Yield the names whose values an expression uses. Of `self.strategy.is_on` that is `is_on` alone."""
    name = name_of(node)
    if name:
        yield name
        return
    for child in ast.iter_child_nodes(node):
        yield from _read_in(child)


@cache
def _blocks(file: str, import_path: tuple[str, ...]) -> list[tuple[int, int, list[ast.expr]]]:
    """Return the first and last line of the body of each `if` and `with` in a library's file, and its expressions."""
    paths = (Path(folder, file) for folder in import_path)
    path = next((path for path in paths if path.is_file()), None)
    blocks = []
    for node in ast.walk(tree_of(str(path))) if path else ():
        if isinstance(node, ast.If | ast.With):
            tests = [node.test] if isinstance(node, ast.If) else [item.context_expr for item in node.items]
            blocks.append((node.lineno, node.body[-1].end_lineno or node.lineno, tests))
    return blocks


@cache
def _named(frame: Frame) -> set[str]:
    return _words(frame.function) | _words(Path(frame.file).stem)


def _words(name: str) -> set[str]:
    """Split a name in snake case or camel case into its words of three letters or more."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]{2,}", name) if len(word) >= 3}


def _are_alike(one: str, other: str) -> bool:
    """Return whether two words share a stem, as `logging` and `log` do, or `profiler` and `profiling`."""
    return one[:_STEM].startswith(other[:_STEM]) or other[:_STEM].startswith(one[:_STEM])
