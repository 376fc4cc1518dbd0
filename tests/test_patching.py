import functools
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator.entry_points import EntryPoint, Layer
from orchestrator.errors import OrchestratorError
from orchestrator.hooks.builders import Builder
from orchestrator.patching import PatchedTwice, around, replace


@pytest.mark.parametrize("patch", [around, replace])
def test_a_name_that_a_library_has_dropped_fails_loudly(patch):
    with pytest.raises(OrchestratorError, match="has no _renamed"):
        patch(SimpleNamespace(), "_renamed", print)


class Library:
    def method(self, value):
        return [value]


def passing(original, *args):
    return original(*args)


@pytest.mark.parametrize("second", [around, replace])
@pytest.mark.parametrize("function", [lambda: None, len], ids=["Python", "built-in"])
def test_a_second_patch_is_refused(function, second):
    module = SimpleNamespace(function=function)
    around(module, "function", passing)
    with pytest.raises(PatchedTwice):
        second(module, "function", passing)


def test_a_second_patch_is_refused_through_a_subclass_an_instance_or_another_wrapper():
    patched = type("Patched", (Library,), {})
    around(patched, "method", passing)
    rewrapped = SimpleNamespace(method=functools.wraps(patched.method)(lambda *args: None))
    for owner in (type("Subclass", (patched,), {}), patched(), rewrapped):
        with pytest.raises(PatchedTwice):
            around(owner, "method", passing)


@pytest.mark.parametrize("layers", list(itertools.permutations([Layer.OBSERVE, Layer.PROBE, Layer.GUARD])))
def test_an_entry_point_is_patched_once_and_calls_its_layers_in_their_order(monkeypatch, layers):
    monkeypatch.setattr(Library, "method", Library.method)
    entry_point = EntryPoint(f"{__name__}:Library.method")
    stand_ins = set()
    for layer in layers:
        entry_point.intercept(layer, lambda proceed, self, value, layer=layer: [layer, *proceed(self, value)])
        stand_ins.add(Library.method)
    assert Library().method(7) == [Layer.OBSERVE, Layer.PROBE, Layer.GUARD, 7]
    assert len(stand_ins) == 1


def test_a_builders_listeners_change_its_arguments_in_their_order(monkeypatch):
    monkeypatch.setattr(Library, "method", Library.method)
    builder = Builder("example", f"{__name__}:Library.method")
    seen = []

    def double(construction):
        construction.kwargs["value"] *= 2

    builder.before(Layer.PROBE, double)
    builder.before(Layer.TUNING, lambda construction: construction.kwargs.update(value=5))
    builder.after(Layer.OBSERVE, lambda construction: seen.append(construction.given["value"]))
    assert Library().method(value=1) == [10]
    assert seen == [1]


def test_only_patching_gets_between_a_library_and_its_callers_for_good():
    """The others are undone when their block ends, or run where this package may not be importable."""
    package = Path(orchestrator.__file__).parent
    users = {
        str(path.relative_to(package))
        for path in package.rglob("*.py")
        if re.search(r"mock\.patch|wrap_function_wrapper", path.read_text())
    }
    assert users <= {"backends/torch_traffic.py", "memory/ledger.py", "probe/launch_line/startup/sitecustomize.py"}
