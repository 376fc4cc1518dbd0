"""What a Keras job builds, and whether it may be read ahead or run several steps at a time."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from orchestrator.backends import tf_private
from orchestrator.job import KerasJob
from orchestrator.patching import around, on_import
from orchestrator.spec.tuning import STEPS_PER_EXECUTION, Built, worst
from orchestrator.tuning.rank import setup
from orchestrator.tuning.rank.builds import Builds, frames
from orchestrator.tuning.rank.proofs import attempt, data
from orchestrator.tuning.rank.proofs.program import Program, Running, running, word
from orchestrator.tuning.rank.proofs.reach import Reach

_BATCH_HOOKS = [f"on_{kind}batch_{end}" for kind in ("", "train_", "test_") for end in ("begin", "end")]


@dataclass
class _Fit:
    arguments: dict[str, Any]
    stack: list[Running]


def install(builds: Builds, is_script: bool) -> None:
    fits: list[_Fit] = []
    in_python: list[Any] = []
    """The functions that some pipeline or graph calls back."""

    def hook(keras: Any) -> None:
        builds.watch("compile", keras.Model, "compile", then=lambda *_: setup.reached(builds))
        builds.watch("fit", keras.Model, "fit")
        around(keras.Model, "fit", fit)  # A trial ends before `fit` does.

    def fit(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        note(builds.here("fit", "fit"), _as_the_user_gave(inspect.signature(original).bind(model, *args, **kwargs)))
        return original(model, *args, **kwargs)

    def note(built: Built, arguments: dict[str, Any]) -> None:
        given = arguments.get("x")
        built.facts["unprefetched"] = isinstance(given, tf.data.Dataset) and "Prefetch" not in type(given).__name__
        fits.append(_Fit(arguments, running(frames())))

    def job_made(built: Built, job: KerasJob, _: Any) -> None:
        note(built, {"x": job.data})
        built.facts["batch_norm"] = any("moving_mean" in each.name for each in getattr(job.model, "weights", ()))

    def calls_back(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        in_python.extend([*args[:1], kwargs.get("generator"), kwargs.get("func")])
        return original(*args, **kwargs)

    def prove(program: Program) -> None:
        builds.survey.findings["pipeline"] = worst(
            attempt(_read_ahead_differs(program, each, in_python)) for each in fits
        )
        builds.survey.findings["steps_unwatched"] = worst(attempt(_steps_matter(program, each)) for each in fits)

    if is_script:
        on_import("keras", hook)
        on_import("tf_keras", hook)
    else:
        builds.watch("keras_job", KerasJob, then=job_made)
    if builds.tuning.survey:
        for owner, name in ((tf.data.Dataset, "from_generator"), (tf, "py_function"), (tf, "numpy_function")):
            around(owner, name, calls_back)
        builds.proofs.append(prove)


def _as_the_user_gave(bound: inspect.BoundArguments) -> dict[str, Any]:
    """A watch shortens `fit`'s epochs and adds a callback, in a hook that runs before ours and has the originals."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals["__name__"].endswith("probe.tensorflow.watching"):
        frame = frame.f_back
    if frame:
        bound = bound.signature.bind(*frame.f_locals["args"], **frame.f_locals["kwargs"])
    return dict(bound.arguments)


def _read_ahead_differs(program: Program, fit: _Fit, in_python: list[Any]) -> Iterator[str]:
    """TensorFlow's own operations give the same elements whenever they run, unless they read a variable."""
    if not isinstance(fit.arguments.get("x"), tf.data.Dataset):
        return
    if any(each.dtype == tf.resource for each in tf_private.captured_by(fit.arguments["x"])):
        yield "the pipeline reads a variable or a table, which may change while it reads ahead"
    reach = Reach(program, in_python)
    yield from data.fetching_has_effects(program, reach)
    yield from data.script_interferes(program, reach, fit.stack)


def _steps_matter(program: Program, fit: _Fit) -> Iterator[str]:
    """Keras runs whole groups of steps, past a given count too, and tells callbacks of one step in each."""
    for name in ("steps_per_epoch", "validation_steps"):
        if (fit.arguments.get(name) or 0) % STEPS_PER_EXECUTION:
            yield f"{name} is no multiple of {STEPS_PER_EXECUTION}"
    for callback in fit.arguments.get("callbacks") or ():
        base = next(kind for kind in reversed(type(callback).__mro__) if hasattr(kind, "on_batch_end"))
        hooks = [
            name for name in _BATCH_HOOKS if getattr(getattr(callback, name), "__func__", 0) != getattr(base, name)
        ]
        is_keras = type(callback).__module__.startswith(("keras.", "tf_keras."))
        by_epoch = getattr(callback, "save_freq", getattr(callback, "update_freq", None)) == "epoch"
        if hooks and not (is_keras and by_epoch):
            yield f"the callback {type(callback).__name__} acts on single steps"
    for node in program.in_order(program.later(fit.stack)):
        counts_steps = isinstance(node, ast.keyword) and node.arg == "steps"
        if counts_steps or (isinstance(node, ast.Call) and word(node.func) == "fit"):
            yield f"{program.place(node)} runs the model again, for a number of steps that was not seen"
