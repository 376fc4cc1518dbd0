"""Lightning chooses its own parallelism, so its `Trainer` and `Fabric` are told the trial's."""

import os
from typing import Any

from orchestrator.errors import Unsupported
from orchestrator.patching import around, existing, on_import
from orchestrator.probe.steps import Probe

_CLASSES = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


def install(probe: Probe) -> None:
    process = probe.process
    local = probe.local_size

    # `fabric run` passes its flags in these.
    asked = os.environ.pop("LT_STRATEGY", "auto")
    for name in ("LT_DEVICES", "LT_NUM_NODES"):
        os.environ.pop(name, None)

    def override(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if local * process.nodes != process.world_size:
            probe.refuse(Unsupported("Lightning needs the same number of workers on each node."))
        strategy = _strategy(kwargs.get("strategy", asked), process.world_size)
        probe.note(
            f"Lightning's devices, num_nodes and strategy were set to {local}, {process.nodes} and "
            f"{strategy if isinstance(strategy, str) else type(strategy).__name__}."
        )
        if probe.journal and isinstance(every := kwargs.get("val_check_interval"), int) and every > 1:
            accumulation = probe.journal.schedule.accumulation
            probe.journal.setting("validation", "val_check_interval")
            kwargs["val_check_interval"] = (
                probe.journal.declared("validation", max(1, every // accumulation)) * accumulation
            )
        original(*args, **kwargs | {"devices": local, "num_nodes": process.nodes, "strategy": strategy})

    def patch(module: Any) -> None:
        around(getattr(module, _CLASSES[module.__name__]), "__init__", override)

    def step(original: Any, strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Under DDP the whole step is one forward pass, which is given the batch. One worker must count alike."""
        if strategy.model is not strategy.lightning_module:
            return original(strategy, *args, **kwargs)
        hooks: Any = probe.subject
        return hooks.forward(
            lambda _, *given, **named: original(strategy, *given, **named), strategy.model, args, kwargs
        )

    def checkpoints(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if probe.journal:
            probe.journal.setting("checkpoint", "every_n_train_steps", "every_n_epochs")
            if every := kwargs.get("every_n_train_steps"):
                kwargs["every_n_train_steps"] = probe.journal.declared("checkpoint", every)
        original(*args, **kwargs)

    for name in _CLASSES:
        on_import(name, patch)
    # It reads its rank at import, which may have come before this process had one.
    on_import("lightning_utilities.core.rank_zero", lambda module: setattr(module.rank_zero_only, "rank", process.rank))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        on_import(f"{package}.callbacks.model_checkpoint", lambda m: around(m.ModelCheckpoint, "__init__", checkpoints))
        on_import(f"{package}.strategies.strategy", lambda module: around(module.Strategy, "training_step", step))


def _strategy(chosen: Any, workers: int) -> Any:
    """The script's own is kept where it is one process a worker, since its settings may be needed."""
    name = chosen if isinstance(chosen, str) else type(chosen).__name__.lower()
    if any(kind in name for kind in ("fsdp", "deepspeed", "modelparallel")):
        return chosen
    if workers == 1:
        return "auto"
    if "ddp" in name and not isinstance(chosen, str) and existing(chosen, "_start_method") == "popen":
        return chosen
    return "ddp_find_unused_parameters_true" if name.endswith("unused_parameters_true") else "ddp"
