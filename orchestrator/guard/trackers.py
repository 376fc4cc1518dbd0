"""Experiment trackers run offline, so that a sweep's short trials do not fill the user's dashboards."""

import os
from pathlib import Path
from typing import Any

from orchestrator.patching import around, on_import


def install(scratch: Path) -> None:
    """Make each tracker write offline into `scratch`, whatever its variables or the script's arguments say."""
    folder = scratch / "trackers"
    folder.mkdir(exist_ok=True)
    store = f"sqlite:///{folder}/mlflow.db"
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "WANDB_RUN_ID", "WANDB_RESUME"):
        os.environ.pop(name, None)  # They name what exists only on the server.
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_DIR=str(folder),
        MLFLOW_TRACKING_URI=store,
        COMET_MODE="offline",
        COMET_START_ONLINE="0",
        COMET_OFFLINE_DIRECTORY=str(folder),
        NEPTUNE_MODE="offline",
        CLEARML_OFFLINE_MODE="1",
    )

    # What a script passes outranks the environment.
    def offline(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"mode": "disabled" if kwargs.get("mode") == "disabled" else "offline"})

    def mlflow(module: Any) -> None:
        around(module, "set_tracking_uri", lambda original, *_, **__: original(store))
        around(module.MlflowClient, "__init__", lambda original, client, *_, **__: original(client, store))

    on_import("wandb", lambda module: around(module, "init", offline))
    on_import("mlflow", mlflow)
