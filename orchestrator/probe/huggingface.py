"""Hugging Face's `Trainer` and Accelerate."""

import os
from functools import partial
from typing import Any

from orchestrator.patching import around, on_import
from orchestrator.profiling.journal import Journal
from orchestrator.profiling.stacks import caller
from orchestrator.spec.profile import Place
from orchestrator.trial.resources import Resources


def install(resources: Resources) -> None:
    if resources.device == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "1"  # Without it they form a process group, and sync nothing.

    def settle(original: Any, arguments: Any) -> None:
        arguments.push_to_hub = False
        arguments.use_cpu = arguments.use_cpu or resources.device == "cpu"
        original(arguments)

    def plain(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """One worker is started without a launcher, and so without DDP. Its cost would flatter every speed-up."""
        model = original(*args, **kwargs)
        if type(model).__name__ == "DistributedDataParallel":
            model.forward = partial(model.module)
        return model

    if resources.workers == 1:
        on_import("accelerate.accelerator", lambda module: around(module.Accelerator, "prepare_model", plain))
    on_import("transformers.training_args", lambda module: around(module.TrainingArguments, "__post_init__", settle))


def watch(journal: Journal) -> None:
    """The trainer is made to evaluate and save within the watch, however rarely it would."""

    made_at: list[Place] = []

    def arguments_made(original: Any, arguments: Any) -> None:
        made_at.append(caller())
        journal.setting("validation", "eval_steps", "eval_strategy")
        journal.setting("checkpoint", "save_steps", "save_strategy")
        journal.setting("input", "dataloader_num_workers")
        if arguments.dataloader_num_workers and not arguments.dataloader_persistent_workers:
            journal.setting("loader_start", "dataloader_persistent_workers", "dataloader_num_workers")
        original(arguments)

    def dispatching(original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if loader.state.num_processes > 1:
            journal.setting("dispatch", "accelerator_config", at=next(iter(made_at), None))

    def training_begins(original: Any, handler: Any, arguments: Any, state: Any, control: Any, **more: Any) -> Any:
        # A period that is a share of all steps was worked out from epochs that are cut short.
        if arguments.eval_strategy == "steps" and arguments.eval_steps >= 1:
            state.eval_steps = journal.declared("validation", state.eval_steps)
        if arguments.save_strategy == "steps" and arguments.save_steps >= 1:
            state.save_steps = journal.declared("checkpoint", state.save_steps)
        return original(handler, arguments, state, control, **more)

    on_import(
        "transformers.training_args", lambda module: around(module.TrainingArguments, "__post_init__", arguments_made)
    )
    on_import("accelerate.data_loader", lambda module: around(module.DataLoaderDispatcher, "__init__", dispatching))
    on_import(
        "transformers.trainer_callback",
        lambda module: around(module.CallbackHandler, "on_train_begin", training_begins),
    )
