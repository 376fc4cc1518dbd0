"""What a Keras job builds."""

from typing import Any

import tensorflow as tf

from orchestrator.job import KerasJob
from orchestrator.measure.tuning import setup
from orchestrator.measure.tuning.builds import Builds
from orchestrator.patching import around, on_import
from orchestrator.spec.trial import Trial
from orchestrator.spec.tuning import Built


def install(builds: Builds, trial: Trial) -> None:
    def hook(keras: Any) -> None:
        builds.watch("compile", keras.Model, "compile", then=lambda *_: setup.reached(builds))
        builds.watch("fit", keras.Model, "fit")
        around(keras.Model, "fit", fit)  # A trial ends before `fit` does.

    def fit(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        _note(builds.here("fit", "fit"), args[0] if args else kwargs.get("x"))
        return original(model, *args, **kwargs)

    if trial.script:
        on_import("keras", hook)
        on_import("tf_keras", hook)
    else:
        builds.watch("keras_job", KerasJob, then=lambda built, _, arguments: _note(built, arguments["data"]))


def _note(built: Built, data: Any) -> None:
    built.facts["unprefetched"] = isinstance(data, tf.data.Dataset) and "Prefetch" not in type(data).__name__
