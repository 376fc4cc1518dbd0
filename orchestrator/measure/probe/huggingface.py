"""Hugging Face's `Trainer` and Accelerate."""

import os
from typing import Any

from orchestrator.measure.probe.files import redirected
from orchestrator.measure.probe.patching import around, on_import
from orchestrator.measure.probe.view import View
from orchestrator.measure.spec import Trial


def install(trial: Trial, view: View) -> None:
    if trial.device == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "1"  # Without it they form a process group, and exchange nothing.

    def settle(original: Any, arguments: Any) -> None:
        arguments.push_to_hub = False
        arguments.use_cpu = arguments.use_cpu or trial.device == "cpu"
        # The trainer deletes old checkpoints from this folder, wherever it is.
        arguments.output_dir = redirected(view.to_save, arguments.output_dir)
        original(arguments)

    on_import("transformers.training_args", lambda module: around(module.TrainingArguments, "__post_init__", settle))
