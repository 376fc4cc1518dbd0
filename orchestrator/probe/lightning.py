"""Lightning chooses its own parallelism, so its `Trainer` and `Fabric` are told the trial's."""

import os
from functools import partial
from typing import Any

from orchestrator.entry_points import Layer
from orchestrator.errors import Unsupported
from orchestrator.hooks import builders
from orchestrator.patching import existing, on_import
from orchestrator.probe.lightning_devices import DeviceCount
from orchestrator.probe.steps import Probe
from orchestrator.profiling.journal import Journal
from orchestrator.spec.note import Note


def install(probe: Probe) -> None:
    """Make Lightning's `Trainer` and `Fabric` use the trial's workers, and in a profile validate and save sooner."""
    # `fabric run` passes its flags in these.
    flagged_strategy = os.environ.pop("LT_STRATEGY", "auto")
    for name in ("LT_DEVICES", "LT_NUM_NODES"):
        os.environ.pop(name, None)

    def set_rank(module: Any) -> None:
        """Set Lightning's `rank_zero_only.rank`, which may have been cached before this process had a rank."""
        module.rank_zero_only.rank = probe.process.rank

    on_import("lightning_utilities.core.rank_zero", set_rank)
    device_count = DeviceCount(probe)
    for builder in (builders.LIGHTNING_TRAINER, builders.FABRIC):
        builder.before(Layer.PROBE, device_count.check)
        builder.before(Layer.PROBE, partial(_impose_workers, probe, flagged_strategy))
    if probe.journal:
        builders.LIGHTNING_TRAINER.before(Layer.PROFILE, partial(_validate_sooner, probe.journal))
        builders.LIGHTNING_CHECKPOINT.before(Layer.PROFILE, partial(_save_sooner, probe.journal))


def _impose_workers(probe: Probe, flagged_strategy: str, trainer: builders.Construction) -> None:
    devices, nodes = probe.local_size, probe.process.nodes
    if devices * nodes != probe.process.world_size:
        probe.refuse(Unsupported("Lightning needs the same number of workers on each node."))
    strategy = _strategy(trainer.kwargs.get("strategy", flagged_strategy), probe.process.world_size)
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    probe.note(Note("probe.lightning_set", devices=devices, nodes=nodes, strategy=name))
    trainer.kwargs.update(devices=devices, num_nodes=nodes, strategy=strategy)


def _strategy(chosen: Any, workers: int) -> Any:
    """Return the Lightning strategy for this many workers: `auto` for one, and otherwise DDP.

    The script's `chosen` one is kept if it shards the model, or is a DDP object that starts subprocesses.
    """
    name = chosen if isinstance(chosen, str) else type(chosen).__name__.lower()
    if any(kind in name for kind in ("fsdp", "deepspeed", "modelparallel")):
        return chosen
    if workers == 1:
        return "auto"
    if "ddp" in name and not isinstance(chosen, str) and existing(chosen, "_start_method") == "popen":
        return chosen
    return "ddp_find_unused_parameters_true" if name.endswith("unused_parameters_true") else "ddp"


def _validate_sooner(journal: Journal, trainer: builders.Construction) -> None:
    batches = trainer.kwargs.get("val_check_interval")
    if isinstance(batches, int) and batches > 1:
        accumulation = journal.schedule.accumulation
        journal.setting("validation", trainer.origin.place, "val_check_interval")
        steps = journal.declared("validation", max(1, batches // accumulation))
        trainer.kwargs["val_check_interval"] = steps * accumulation
    elif (trainer.kwargs.get("check_val_every_n_epoch") or 1) > 1 and batches in (None, 1.0):
        journal.setting("validation", trainer.origin.place, "check_val_every_n_epoch")
        journal.profile.periods_in_epochs["validation"] = trainer.kwargs.pop("check_val_every_n_epoch")


def _save_sooner(journal: Journal, callback: builders.Construction) -> None:
    journal.setting("checkpoint", callback.origin.place, "every_n_train_steps", "every_n_epochs")
    steps = callback.kwargs.get("every_n_train_steps")
    if steps:
        callback.kwargs["every_n_train_steps"] = journal.declared("checkpoint", steps)
    elif (callback.kwargs.get("every_n_epochs") or 1) > 1:
        journal.profile.periods_in_epochs["checkpoint"] = callback.kwargs.pop("every_n_epochs")
