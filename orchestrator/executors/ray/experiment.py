"""The Ray Tune experiment. Its searcher suggests what the runner asks for, one trial at a time."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import cloudpickle, tune
from ray.tune.search import Searcher

from orchestrator.executors import Lost
from orchestrator.executors.ray.cluster import blamed
from orchestrator.spec.result import Result
from orchestrator.threads import in_background

R = TypeVar("R", bound=Result)


class Experiment:
    """One Tune run that lasts for the whole sweep, and takes trials as they are submitted."""

    def __init__(self, scratch: Path) -> None:
        self._searcher = RunnerSearcher()
        # A trial that asked for any CPU would never start where the worker group holds them all. It asks for this node.
        resources = tune.PlacementGroupFactory([{f"node:{ray.util.get_node_ip_address()}": 0.001}])
        tuner = tune.Tuner(
            tune.with_resources(Measurement, resources),
            tune_config=tune.TuneConfig(
                search_alg=self._searcher,
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="sweep",
                storage_path=str(scratch / "tune"),
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        self.ended = in_background(tuner.fit)
        # Tune starts its actor for the first trial. An empty one lets that happen while the worker group starts.
        self.started = self.submit({}, lambda: Result("skipped"))

    def submit(self, settings: dict[str, Any], measure: Callable[[], R]) -> "Future[R]":
        """Queue a Tune trial that shows these settings and calls `measure`, and return the future of its result."""
        config = settings | {"measure": cloudpickle.dumps(measure)}
        future: Future[Any] = Future()
        self._searcher.requests.put((config, future))
        return future


class RunnerSearcher(Searcher):
    """A searcher that chooses nothing: it suggests each submitted request, and resolves its future."""

    def __init__(self) -> None:
        super().__init__()
        self.requests: queue.SimpleQueue[tuple[dict[str, Any], Future[Result]]] = queue.SimpleQueue()
        self._running: Future[Result] | None = None

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if self._running:
            return None
        config, self._running = self.requests.get()  # The search chooses only once it has seen the last result.
        return config

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        future = self._running
        self._running = None
        assert future
        outcome = result["outcome"].pop() if result and not error else Lost("the Tune trial's actor died")
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

    def __getstate__(self) -> dict[str, Any]:
        """Return an empty state for Tune's snapshots, since a sweep resumes from its results folder."""
        return {}

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class Parcel:
    """Holds a result until it is read once. Tune keeps every trial's last result for good, and ours are large."""

    def __init__(self, content: Result | Exception) -> None:
        self._content = [content]

    def pop(self) -> Result | Exception:
        return self._content.pop()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parcel":
        return self


class Measurement(tune.Trainable):
    """The Tune trial: its one step calls the pickled `measure` of its config."""

    def step(self) -> dict[str, Any]:
        try:
            outcome = cloudpickle.loads(self.config["measure"])()
        except Exception as error:
            return {"done": True, "outcome": Parcel(blamed(error))}
        return {"done": True, **outcome.metrics(), "outcome": Parcel(outcome)}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True
