"""The process of a script that builds a Ray Train trainer: it gets the trial's cluster, and the trainer its workers."""

import os
import pickle
import secrets
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray import cloudpickle
from ray.train import RunConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Empty, Queue

from orchestrator.accelerators import ACCELERATOR
from orchestrator.errors import InputError
from orchestrator.executors.ray import private
from orchestrator.executors.ray.train_script.guarding import Folders, setup_hook
from orchestrator.executors.ray.train_script.worker import Findings, Order, name_interface, train
from orchestrator.executors.ray.worker_group import here, pinned
from orchestrator.guard.plan import CONFINES_ITSELF
from orchestrator.node import child
from orchestrator.patching import around, on_import
from orchestrator.probe import script as scripts
from orchestrator.probe.interpreter import run_script
from orchestrator.probe.steps import script_of
from orchestrator.spec.launch import THREAD_VARIABLES
from orchestrator.spec.result import Result
from orchestrator.threads import in_background
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process, Task, Trial

# A trainer's script is no rank of anything.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# Ray sets these for each worker itself.
_RAYS_VARIABLES = ("RAY_", ACCELERATOR.visibility_variable)


@dataclass(frozen=True)
class OwnTrainerTask(Task[Result]):
    """Run a script that builds a Ray Train trainer. That trainer's workers then carry out `order.trial`."""

    order: Order

    result_type = Result

    def describe_timeout(self, trial: Trial[Any], stuck_at: str, last_output: str) -> str:
        return self.order.trial.task.describe_timeout(trial, stuck_at, last_output)

    def run(self, process: Process, reporter: Reporter) -> None:
        _run_script(self.order, process, reporter)


def _run_script(order: Order, process: Process, reporter: Reporter) -> None:
    """Run the user's script with Ray hooked. The process ends in its trainer's `fit`, or with the script's error."""
    scripts.check(script_of(order.trial))
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    # `ray.train.report` waits for this poll, so the script must get Ray's own interval, and not the sweep's.
    for name, value in private.default_poll_interval().items():
        os.environ[name] = order.trial.resources.env.get(name, value)
    guarded = reporter.guarded
    assert guarded
    code = Path(guarded.as_user_knows(str(Path.cwd())))
    scripts.enter_script(process, reporter.report, guarded)
    hooks = _Hooks(order, Folders(guarded.plan.scratch, guarded.plan.cache_layer, reporter.folder.parent, code))
    around(ray, "init", hooks.init)
    around(DataParallelTrainer, "__init__", hooks.build)
    around(DataParallelTrainer, "fit", hooks.fit)
    on_import("ray.tune.tuner", lambda module: around(module.Tuner, "fit", _refuse_tuner))
    try:
        run_script(process.launch, None, guarded)
        raise InputError("the script ended without calling its trainer's fit().")
    except BaseException as error:
        scripts.fail(order.trial, reporter, error)
        child.leave(1)


def _refuse_tuner(*_: Any, **__: Any) -> NoReturn:
    raise InputError("the script runs a Ray Tune search. Sweep one configuration of it: call the trainer's fit().")


class _Hooks:
    """The wrappers of `ray.init`, and of the trainer's `__init__` and `fit`, in the script's process."""

    def __init__(self, order: Order, here: Folders) -> None:
        self._order = order
        self._folders = here
        self._findings = Findings()
        self._context: Any = None
        self._env = dict(os.environ)

    def init(self, original: Any, *_: Any, runtime_env: Any = None, **__: Any) -> Any:
        """Join the sweep's cluster, whatever cluster the script names or would start."""
        if not ray.is_initialized():
            self._context = original(self._order.address, runtime_env=self._runtime_env(dict(runtime_env or {})))
            self._findings.job_id = ray.get_runtime_context().get_job_id()
            self._save()
        return self._context

    def _runtime_env(self, scripts_env: dict[str, Any]) -> dict[str, Any]:
        """Merge the script's runtime environment with the sweep's, and add the hook that guards each worker."""
        sweeps_env = self._order.runtime_env
        # A Ray that the script started would hand its workers the variables that the script has set.
        changed = os.environ.items() - self._env.items()
        variables = {name: value for name, value in changed if not name.startswith(_RAYS_VARIABLES)}
        variables |= sweeps_env.get("env_vars", {})
        variables |= scripts_env.get("env_vars", {})
        variables[CONFINES_ITSELF] = "1"  # A script may hand its workers all its variables, the guard's among them.
        folders_by_node = self._order.other_nodes | {self._order.node_id: self._folders}
        hook = setup_hook(self._order.trial, folders_by_node, scripts_env.get("worker_process_setup_hook"))
        return scripts_env | sweeps_env | {"env_vars": variables, "worker_process_setup_hook": hook}

    def build(self, original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        """Build the script's trainer with the trial's workers, variables and storage in place of its own."""
        resources = self._order.trial.resources
        placement = resources.placement
        workers = {share.node.id: share.workers for share in placement.shares}
        kwargs["scaling_config"] = pinned(workers, placement.gpu, placement.cpus_per_worker)

        worker_env = dict(getattr(kwargs.get("run_config"), "worker_runtime_env", None) or {})
        threads = dict.fromkeys((*THREAD_VARIABLES, "TF_NUM_INTRAOP_THREADS"), str(resources.threads))
        worker_env["env_vars"] = worker_env.get("env_vars", {}) | threads | resources.env
        # The script's own name and storage would resume its last run, and add to it.
        kwargs["run_config"] = RunConfig(
            name=f"orchestrator-{secrets.token_hex(4)}",
            storage_path=str(self._folders.trial / "train"),
            callbacks=[private.before_training(name_interface)] if len(placement.shares) > 1 else [],
            worker_runtime_env=worker_env,
        )
        original(trainer, *args, **kwargs)

    def fit(self, original: Any, trainer: Any) -> NoReturn:
        """Start the trainer, save its workers' reports as they come, and exit once all succeed or one fails."""
        if not ray.is_initialized():
            ray.init()
        queue = Queue(actor_options={"num_cpus": 0, "label_selector": here()})
        start = partial(train, self._order, queue)
        # As bytes, since the function can be unpickled only once the user's modules can be found.
        private.wrap_train_function(trainer, lambda function: partial(start, cloudpickle.dumps(function)))
        ended = in_background(partial(original, trainer))
        succeeded = 0
        while succeeded < self._order.trial.resources.workers:
            try:
                process, report, exit_code = queue.get(timeout=0.5)
            except Empty:
                if ended.done():
                    ended.result()
                    raise InputError("the trainer ended before its workers were timed.") from None
                continue
            self._findings.reports[process.rank] = (process, report)
            self._save()
            if exit_code == 0:
                succeeded += 1
            elif exit_code is not None:
                break
        child.leave(0)

    def _save(self) -> None:
        """Write the findings atomically, since this process may be killed at any moment."""
        draft = self._order.findings_path.with_suffix(".partial")
        draft.write_bytes(pickle.dumps(self._findings))
        draft.replace(self._order.findings_path)
