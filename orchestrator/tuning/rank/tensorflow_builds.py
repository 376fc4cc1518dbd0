"""What a Keras job builds, and whether it may be read ahead or run several steps at a time."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from orchestrator.entry_points import Layer
from orchestrator.frameworks.tensorflow import private
from orchestrator.hooks import builders
from orchestrator.patching import around
from orchestrator.spec.tuning import STEPS_PER_EXECUTION, Built, worst
from orchestrator.trial.frames import users_frames
from orchestrator.tuning.rank import setup
from orchestrator.tuning.rank.builds import Builds
from orchestrator.tuning.rank.proofs import attempt, data
from orchestrator.tuning.rank.proofs.program import Program, Running, running, word
from orchestrator.tuning.rank.proofs.reach import Reach

_BATCH_HOOKS = [f"on_{kind}batch_{end}" for kind in ("", "train_", "test_") for end in ("begin", "end")]


@dataclass
class _Fit:
    arguments: dict[str, Any]
    """As the user gave them."""
    stack: list[Running]


def install(builds: Builds, is_script: bool) -> None:
    """Hook Keras's `compile` and `fit` for a script, or `KerasJob` for a job, to record and edit their calls."""
    if is_script:
        builds.follow(builders.KERAS_COMPILE, then=lambda *_: setup.reached(builds))
        builds.follow(builders.KERAS_FIT)
    else:
        builds.follow(builders.KERAS_JOB)
    if builds.tuning.survey:
        _FitSurvey(builds, is_script)


class _FitSurvey:
    """Notes each call of `fit`, or each `KerasJob`, and at the survey's end has its remedies proved safe."""

    def __init__(self, builds: Builds, is_script: bool) -> None:
        self._builds = builds
        self._fits: list[_Fit] = []
        self._python_functions: list[Any] = []
        """Those that some pipeline or graph calls back."""
        if is_script:
            builders.KERAS_FIT.before(Layer.TUNING, self._fit_called)  # A trial ends before `fit` does.
        else:
            builders.KERAS_JOB.after(Layer.TUNING, self._job_built)
        for owner, name in ((tf.data.Dataset, "from_generator"), (tf, "py_function"), (tf, "numpy_function")):
            around(owner, name, self._takes_python_function)
        builds.proofs.append(self._prove)

    def _fit_called(self, fit: builders.Construction) -> None:
        self._note(self._builds.built(fit.origin), fit.given)

    def _job_built(self, construction: builders.Construction) -> None:
        job = construction.instance
        built = self._builds.built(construction.origin)
        self._note(built, {"x": job.data})
        built.facts["batch_norm"] = any("moving_mean" in weight.name for weight in getattr(job.model, "weights", ()))

    def _note(self, built: Built, arguments: dict[str, Any]) -> None:
        source = arguments.get("x")
        built.facts["unprefetched"] = isinstance(source, tf.data.Dataset) and "Prefetch" not in type(source).__name__
        self._fits.append(_Fit(arguments, running(users_frames())))

    def _takes_python_function(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function such as `tf.py_function`, and record the Python callable that it was given."""
        self._python_functions += [*args[:1], kwargs.get("generator"), kwargs.get("func")]
        return original(*args, **kwargs)

    def _prove(self, program: Program) -> None:
        findings = self._builds.survey.findings
        findings["pipeline"] = worst(
            attempt(_read_ahead_differs(program, fit, self._python_functions)) for fit in self._fits
        )
        findings["steps_unwatched"] = worst(attempt(_steps_matter(program, fit)) for fit in self._fits)


def _read_ahead_differs(program: Program, fit: _Fit, python_functions: list[Any]) -> Iterator[str]:
    """Yield why prefetching could change the data. TensorFlow's own operations cannot, unless they read a variable."""
    if not isinstance(fit.arguments.get("x"), tf.data.Dataset):
        return
    if any(tensor.dtype == tf.resource for tensor in private.captured_by(fit.arguments["x"])):
        yield "the pipeline reads a variable or a table, which may change while it reads ahead"
    reach = Reach(program, python_functions)
    yield from data.fetching_has_effects(program, reach)
    yield from data.script_interferes(program, reach, fit.stack)


def _steps_matter(program: Program, fit: _Fit) -> Iterator[str]:
    """Yield why `steps_per_execution` could change the run.

    Keras then runs whole groups of steps, past a given count too, and tells callbacks of only one step in each.
    """
    for name in ("steps_per_epoch", "validation_steps"):
        if (fit.arguments.get(name) or 0) % STEPS_PER_EXECUTION:
            yield f"{name} is no multiple of {STEPS_PER_EXECUTION}"
    for callback in fit.arguments.get("callbacks") or ():
        if _acts_on_steps(callback):
            yield f"the callback {type(callback).__name__} acts on single steps"
    for node in program.in_order(program.later(fit.stack)):
        counts_steps = isinstance(node, ast.keyword) and node.arg == "steps"
        if counts_steps or (isinstance(node, ast.Call) and word(node.func) == "fit"):
            yield f"{program.place(node)} runs the model again, for a number of steps that was not seen"


def _acts_on_steps(callback: Any) -> bool:
    """Return whether a callback overrides a hook for batches, and is not one of Keras's own set to act by epoch."""
    is_keras = type(callback).__module__.startswith(("keras.", "tf_keras."))
    frequency = getattr(callback, "save_freq", getattr(callback, "update_freq", None))
    if is_keras and frequency == "epoch":
        return False
    base = next(kind for kind in reversed(type(callback).__mro__) if hasattr(kind, "on_batch_end"))
    return any(getattr(getattr(callback, name), "__func__", None) != getattr(base, name) for name in _BATCH_HOOKS)
