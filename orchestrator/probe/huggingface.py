"""Hugging Face's `Trainer` and Accelerate."""

import os
from functools import partial
from typing import Any

from orchestrator.patching import around, on_import
from orchestrator.spec.trial import Trial


def install(trial: Trial) -> None:
    if trial.device == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "1"  # Without it they form a process group, and sync nothing.

    def settle(original: Any, arguments: Any) -> None:
        arguments.push_to_hub = False
        arguments.use_cpu = arguments.use_cpu or trial.device == "cpu"
        original(arguments)

    def plain(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """One worker is started without a launcher, and so without DDP. Its cost would flatter every speed-up."""
        model = original(*args, **kwargs)
        if type(model).__name__ == "DistributedDataParallel":
            model.forward = partial(model.module)
        return model

    if trial.workers == 1:
        on_import("accelerate.accelerator", lambda module: around(module.Accelerator, "prepare_model", plain))
    on_import("transformers.training_args", lambda module: around(module.TrainingArguments, "__post_init__", settle))
