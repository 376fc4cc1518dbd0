"""What a trial changes in Hugging Face's `Trainer` and in Accelerate."""

import os
from functools import partial
from typing import Any

from orchestrator.entry_points import Layer
from orchestrator.hooks import builders, origins
from orchestrator.patching import around_when_imported
from orchestrator.profiling.journal import Journal
from orchestrator.trial.resources import Resources


def install(resources: Resources) -> None:
    """Patch `Trainer` and Accelerate to use the trial's kind of device, skip DDP for one worker, and never push."""

    def settle(construction: builders.Construction) -> None:
        arguments = construction.instance
        arguments.push_to_hub = False
        if not resources.on_gpu:
            arguments.use_cpu = True

    if not resources.on_gpu:
        os.environ["ACCELERATE_USE_CPU"] = "1"  # Without it they form a process group, and sync nothing.
    if resources.workers == 1:
        around_when_imported("accelerate.accelerator:Accelerator.prepare_model", _without_ddp)
    builders.TRAINING_ARGUMENTS.before(Layer.PROBE, settle)


def profile(journal: Journal) -> None:
    """Note the trainer's settings, and make it evaluate and save within the profile, however rarely it would."""
    builders.TRAINING_ARGUMENTS.before(Layer.PROFILE, partial(_note_settings, journal))
    builders.BATCH_DISPATCHER.after(Layer.PROFILE, partial(_note_dispatching, journal))
    around_when_imported("transformers.trainer_callback:CallbackHandler.on_train_begin", partial(_hasten, journal))


def _without_ddp(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Bypass DDP for one worker. The user would start it with no launcher, and DDP would flatter every speed-up."""
    model = original(*args, **kwargs)
    if type(model).__name__ == "DistributedDataParallel":
        model.forward = partial(model.module)
    return model


def _note_settings(journal: Journal, construction: builders.Construction) -> None:
    arguments, place = construction.instance, construction.origin.place
    journal.setting("validation", place, "eval_steps", "eval_strategy")
    journal.setting("checkpoint", place, "save_steps", "save_strategy")
    journal.setting("input", place, "dataloader_num_workers")
    if arguments.dataloader_num_workers and not arguments.dataloader_persistent_workers:
        journal.setting("loader_start", place, "dataloader_persistent_workers", "dataloader_num_workers")


def _note_dispatching(journal: Journal, dispatcher: builders.Construction) -> None:
    """Record the user's line that makes rank 0 load all batches: the `TrainingArguments`, or Accelerate's call."""
    if dispatcher.instance.state.num_processes > 1:
        origin = origins.first(builders.TRAINING_ARGUMENTS.kind) or dispatcher.origin
        journal.setting("dispatch", origin.place, "accelerator_config")


def _hasten(journal: Journal, original: Any, handler: Any, args: Any, state: Any, control: Any, **more: Any) -> Any:
    """Shorten the trainer's `eval_steps` and `save_steps` as training begins, so that the profile sees both.

    A value below 1 is a fraction of all steps, which are cut already.
    """
    if args.eval_strategy == "steps" and args.eval_steps >= 1:
        state.eval_steps = journal.declared("validation", state.eval_steps)
    if args.save_strategy == "steps" and args.save_steps >= 1:
        state.save_steps = journal.declared("checkpoint", state.save_steps)
    return original(handler, args, state, control, **more)
