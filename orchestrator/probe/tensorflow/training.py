"""The probe's TensorFlow side: it starts the observer, and checks that the script trains as the trial asks."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.errors import InputError, Unsupported
from orchestrator.frameworks.tensorflow.devices import GpuClock, on_gpu, uses_tf32, weigh
from orchestrator.hooks import events
from orchestrator.hooks.tensorflow.steps import TensorFlowObserver
from orchestrator.probe.steps import Probe
from orchestrator.probe.tensorflow import short_epochs
from orchestrator.probe.tensorflow.loader import DatasetReplay
from orchestrator.spec.note import Note
from orchestrator.spec.report import Trained

STRATEGIES = {
    "tf-mirrored": "MirroredStrategy",
    "tf-multiworker": "MultiWorkerMirroredStrategy",
    "tf-central-storage": "CentralStorageStrategy",
}
_BACKENDS = {strategy: backend for backend, strategy in STRATEGIES.items()}
_BACKENDS["CollectiveAllReduceStrategy"] = "tf-multiworker"  # the name of its class inside TensorFlow


class TensorFlowProbe:
    def __init__(self, probe: Probe) -> None:
        self.windows: Sequence[str] = ()
        self._probe = probe
        self._observer = TensorFlowObserver(probe.workers_here, probe.script.count == "tokens")
        self._replay = DatasetReplay(probe, self._observer.fetches)
        events.subscribe(events.ReplicasSeen, self._check_replicas)
        if probe.resources.on_gpu:
            probe.stopwatch.device = GpuClock()
        if probe.journal:
            short_epochs.install(probe.journal)

    def drain(self, step_time_s: float) -> None:
        self._replay.drain(step_time_s)

    def inspect(self) -> Trained:
        probe, observer = self._probe, self._observer
        weights = list(observer.weights.values())
        must_be_on_gpu = probe.resources.on_gpu and probe.script.backend != "tf-central-storage"
        if must_be_on_gpu and weights and not on_gpu(weights):
            raise InputError("this is a GPU trial, but the script's weights are not on a GPU.")
        if probe.resources.workers > 1 and not weights:
            probe.warn(Note("probe.no_gradients"))
        if probe.instrument.replays:
            self._offer_windows()
        precision = observer.precision
        if precision == "fp32" and uses_tf32():
            precision = "tf32"
        return replace(weigh(weights), precision=precision, backend=_BACKENDS.get(observer.strategy or ""))

    def _offer_windows(self) -> None:
        probe = self._probe
        self.windows = ("replay",) if probe.feeders else ()
        if probe.resources.workers > 1 or not probe.feeders:
            probe.note(Note("probe.partly_explained", can_replay=bool(probe.feeders)))

    def _check_replicas(self, seen: events.ReplicasSeen) -> None:
        """End the trial if the script's replicas are not its workers.

        A script with no strategy is started again as single-replica copies, whose weights are averaged in each step.
        """
        probe = self._probe
        script, workers = probe.script, probe.resources.workers
        if not seen.has_strategy and workers > 1 and script.start == "typed":
            probe.start_again("copies")
        expected = 1 if script.start == "copies" else workers
        if seen.replicas != expected:
            probe.refuse(
                Unsupported(
                    f"the script trains {seen.replicas} connected replica(s), where this trial has {workers}. "
                    f"Under {script.backend} it must build its model in the scope of a {STRATEGIES[script.backend]}."
                )
            )
