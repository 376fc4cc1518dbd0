"""Every private name of Ray's that this package relies on. Under a Ray that lacks one, it fails and says which.

Train is slow to import, so its names are imported where they are used.
"""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import ray

from orchestrator.patching import around, replace


def without_monitors() -> None:
    """Keep a private Ray from starting its dashboard, log monitor and autoscaler, which take time and serve nobody."""
    for daemon in ("start_api_server", "start_log_monitor", "start_monitor"):
        replace(ray._private.node.Node, daemon, _nothing)
    # As if the dashboard were not installed, so that the node's agent gathers no metrics beside the trials.
    replace(ray._private.utils, "get_dashboard_dependency_error", ImportError)


def gpus_of_this_node() -> list[str] | None:
    """Return the GPUs that were visible when this worker's node was started, or None if all were.

    Ray overwrites the variable that lists them for each task.
    """
    visible: list[str] | None = ray._private.worker.global_worker.original_visible_accelerator_ids["GPU"]
    return visible


def _nothing(*_: Any, **__: Any) -> None:
    pass


def without_helper_actors(trainer: Any, inherits: bool) -> None:
    """Keep a trainer from starting Train's helper actors, which are slow to start and each wake 100 times a second.

    The group has no datasets, meets no barrier of Train's, finds its nodes there already, and gives them back itself.
    With `inherits`, its workers get no runtime environment.
    """
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    def run(original: Any, *, scaling_policy: Any, callbacks: Any, **parts: Any) -> Any:
        for request in ("_send_resource_request", "_maybe_send_resource_request", "_cancel_resource_request"):
            replace(scaling_policy, request, _nothing)
        for callback in callbacks:
            if isinstance(callback, DatasetsCallback):
                replace(callback, "before_init_train_context", _no_datasets)
            elif isinstance(callback, PlacementGroupCleanerCallback):
                replace(callback, "after_controller_start", partial(_in_controller, inherits))
                replace(callback, "after_worker_group_start", _nothing)
        return original(scaling_policy=scaling_policy, callbacks=callbacks, **parts)

    around(trainer, "_initialize_and_run_controller", run)


def _no_datasets(workers: list[Any]) -> dict[str, list[None]]:
    return {"dataset_shard_provider": [None] * len(workers)}


def _in_controller(inherits: bool, *_: Any, **__: Any) -> None:
    """In Train's controller process, disable the barrier actor and, if `inherits`, runtime environments."""
    from ray.train.v2._internal.execution.worker_group import state, worker_group

    no_barrier = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda **_: "no barrier"))
    replace(worker_group, "SynchronizationActor", no_barrier)
    replace(state, "_shutdown_sync_actor", _nothing)
    if inherits:
        without_runtime_envs()


@cache  # A process may run several sweeps, and is patched once.
def without_runtime_envs() -> None:
    """Patch `ray.remote` to ignore `runtime_env`.

    A private Ray's workers inherit our variables, and would import Ray twice with a runtime environment.
    """

    def remote(original: Any, /, *args: Any, **options: Any) -> Any:
        if "runtime_env" in options:
            options["runtime_env"] = None
        return original(*args, **options)

    around(ray, "remote", remote)


@cache
def without_tunes_polling() -> None:
    """Slow Tune's loop, which would go round ten times a second during a trial. A result still wakes it at once."""
    from ray.air.execution._internal.actor_manager import RayActorManager

    def wait(original: Any, manager: Any, timeout: float | None = None) -> Any:
        return original(manager, 2 if manager.num_live_actors else timeout)

    around(RayActorManager, "next", wait)


def wrap_train_function(trainer: Any, wrap: Callable[[Any], Any]) -> None:
    """Make the trainer's workers run `wrap(function)` in place of its training function."""
    around(trainer, "_get_train_func", lambda original: wrap(original()))


def before_training(function: Callable[[], None]) -> Any:
    """Make a Train callback that calls `function` in each worker, before the framework's process group is formed."""
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback

    def call(_: Any, workers: list[Any]) -> dict[str, list[Any]]:
        ray.get([worker.execute_async(function) for worker in workers])
        return {}

    callback = type("BeforeTraining", (WorkerGroupCallback,), {})
    replace(callback, "before_init_train_context", call)
    return callback()


def around_reports(hook: Callable[..., None]) -> None:
    """Pass this worker's calls of `ray.train.report` through `hook`, however its code imported that function."""
    from ray.train.v2._internal.execution.train_fn_utils import get_train_fn_utils

    around(get_train_fn_utils(), "report", hook)


def default_poll_interval() -> dict[str, str]:
    """Return the variable that sets how often Train's controller polls its workers, with Ray's default value."""
    from ray.train.v2._internal.constants import DEFAULT_HEALTH_CHECK_INTERVAL_S, HEALTH_CHECK_INTERVAL_S_ENV_VAR

    return {HEALTH_CHECK_INTERVAL_S_ENV_VAR: str(DEFAULT_HEALTH_CHECK_INTERVAL_S)}
