"""What the analysis answers with. The fields are those of the JSON; None is unknown. Intervals are 95%."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from orchestrator.spec.note import Note

Verdict = Literal["baseline", "same", "faster", "slower", "inconclusive"]
CAUSES = ("input", "communication", "contention", "straggler", "small_batch", "unexplained")
CAUSES_BETWEEN_STEPS = ("validation", "checkpoint", "loader_start", "pause", "repeated_data")

MIN_EFFICIENCY = 0.7
"""By default, no worker count that is less efficient is recommended."""


def is_efficient(efficiency: float | None, min_efficiency: float) -> bool:
    return (efficiency or 0) >= min_efficiency - 1e-9  # Exactly 70% must not lose to rounding.


@dataclass(frozen=True)
class Fix:
    """A remedy for one point, and what it gained if it was tried."""

    name: str
    advice: str
    changes_optimisation: bool
    sweep_lines: tuple[str, ...] = ()
    flags: str | None = None
    """The same as `sweep_lines`, quoted for a shell: `--set ...`."""
    code_lines: tuple[str, ...] = ()
    gain: float | None = None
    """Throughput over the unchanged job's in the same rounds. None unless it was measured."""
    gain_low: float | None = None
    gain_high: float | None = None
    verdict: Verdict | None = None
    """Against the unchanged job."""
    error: str | None = None
    """Why a remedy that was tried has no gain."""


@dataclass(frozen=True)
class Finding:
    """Something worth knowing about a curve that its speed-ups do not show."""

    kind: Literal["waits_for_data", "slow_input", "same_samples", "start_up", "separate_experiments"]
    text: str
    workers: int
    nodes: int | None


@dataclass(frozen=True)
class WholeRun:
    """Steps and all that recurs between them. A sample that several ranks train on in one step counts once."""

    samples_per_s: float
    speedup: float
    speedup_low: float | None
    speedup_high: float | None
    verdict: Verdict
    epoch_s: float | None
    passes_per_epoch: float
    watched_steps: int
    share: dict[str, float]


@dataclass(frozen=True)
class Site:
    """A line of the user's. Its times are for a step, with recurring work spread over its period."""

    file: str
    line: int
    code: str
    lost_s: float
    """Against perfect scaling."""
    what: str
    time_s: float
    kind: str


@dataclass(frozen=True)
class CurvePoint:
    """With no `ok` trial, a point has only its settings, `status` and `error`."""

    workers: int
    nodes: int | None
    point_id: str | None = None
    batch_per_worker: float | None = None
    global_batch: float | None = None
    grad_accumulation: int | None = None
    status: str = "ok"
    """`ok` if any of its trials is."""
    error: str | None = None
    repeats: int = 0
    """Its `ok` trials."""
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    step_time_s: float | None = None
    data_wait_s: float | None = None
    setup_s: float | None = None
    warmup_s: float | None = None
    peak_memory_bytes: int | None = None
    servers: int | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    """None for the baseline, and where there are no repeats to take an interval from."""
    speedup_high: float | None = None
    marginal_speedup: float | None = None
    """Against the fastest placement of the previous worker count."""
    efficiency: float | None = None
    verdict: Verdict | None = None
    bottleneck: str | None = None
    """The largest entry of `step_breakdown_s`."""
    step_breakdown_s: dict[str, float] | None = None
    """`input`, `compute`, `communication`, `contention` and `straggler`, as far as they were separated. The rest
    is `unexplained`, or with no one-worker baseline `compute_and_communication`. They add up to `step_time_s`."""
    cause: str | None = None
    """`none`, or one of `CAUSES` and `CAUSES_BETWEEN_STEPS`. None where nothing was measured that could tell."""
    ideal_step_time_s: float | None = None
    """The step under perfect scaling. With all of `lost_s`, it adds up to `step_time_s`."""
    lost_s: dict[str, float] | None = None
    """Seconds a step, by cause. An entry can be negative: a gain, or noise."""
    lost_low_s: dict[str, float] | None = None
    lost_high_s: dict[str, float] | None = None
    causes: tuple[str, ...] = ()
    """Every cause that passes the test, the largest first."""
    evidence: tuple[str, ...] = ()
    """Whole sentences. The first says why, where there is a cause."""
    fixes: tuple[Fix, ...] = ()
    whole_run: WholeRun | None = None
    sites: tuple[Site, ...] = ()
    mfu: float | None = None
    communication_s: dict[str, float] | None = None
    """For a sharded or split job, its communication by kind: `gradient_sync`, `weight_gathers`, `tensor_parallel`."""
    traffic: dict[str, dict[str, int]] | None = None
    """As in the column of that name, like the next four."""
    basis: str = "measured"
    assumes: tuple[str, ...] = ()
    link_error: float | None = None
    link_bits_per_s: float | None = None
    fits: bool | None = None
    """False if it ran out of memory, or would."""

    @property
    def overall(self) -> "CurvePoint":
        """With the whole run's figures in place of the steady ones, where it is known. Advice follows these."""
        if not (run := self.whole_run):
            return self
        figures = {
            name: getattr(run, name) for name in ("samples_per_s", "speedup", "speedup_low", "speedup_high", "verdict")
        }
        tokens = self.tokens_per_s and self.tokens_per_s * run.samples_per_s / (self.samples_per_s or 1)
        efficiency = (self.efficiency or 0) * run.speedup / (self.speedup or 1)
        return replace(self, **figures, efficiency=efficiency, tokens_per_s=tokens)


@dataclass(frozen=True)
class Curve:
    key: dict[str, Any]
    label: str
    """The settings that tell it from the other curves; empty if it is alone."""
    scaling: str | None
    points: tuple[CurvePoint, ...]
    unit: str = "samples"
    parameters: int | None = None
    gradient_bytes: int | None = None
    baseline_workers: int | None = None
    """None, like the next five, if no point was measured."""
    baseline_nodes: int | None = None
    fastest_workers: int | None = None
    fastest_nodes: int | None = None
    recommended_workers: int | None = None
    recommended_nodes: int | None = None
    notes: tuple[str, ...] = ()
    """Limits of this curve's verdicts. `Summary.warnings` has them too."""
    findings: tuple[Finding, ...] = ()
    """The most pressing first. `waits_for_data` comes before the verdict."""

    @property
    def measured(self) -> tuple[CurvePoint, ...]:
        return tuple(point for point in self.points if point.status == "ok")

    @property
    def overall(self) -> "Curve":
        return replace(self, points=tuple(point.overall for point in self.points))

    @property
    def baseline(self) -> CurvePoint | None:
        return self.point(self.baseline_workers, self.baseline_nodes)

    @property
    def fastest(self) -> CurvePoint | None:
        return self.point(self.fastest_workers, self.fastest_nodes)

    @property
    def recommended(self) -> CurvePoint | None:
        return self.point(self.recommended_workers, self.recommended_nodes)

    def point(self, workers: int | None, nodes: int | None) -> CurvePoint | None:
        return next((point for point in self.points if (point.workers, point.nodes) == (workers, nodes)), None)


@dataclass(frozen=True)
class LayoutPoint:
    """One way to run a job on so many workers. `key` is its curve's, with its own batch."""

    workers: int
    key: dict[str, Any]
    samples_per_s: float
    peak_memory_bytes: int | None
    nodes: int | None = None
    point_id: str | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None


@dataclass(frozen=True)
class BestLayout(LayoutPoint):
    ties: tuple[LayoutPoint, ...] = ()
    """Those that are not shown to be slower, the fastest first."""
    why: Note | None = None
    """What the fastest of the slower ones pays for, where that was measured."""


@dataclass(frozen=True)
class BreakEven:
    """Where speed-up crosses 1 along one axis. A line that crosses twice has two entries."""

    key: dict[str, Any]
    """The settings held: the curves' key, less `axis`."""
    workers: int | None
    """None along `workers`."""
    nodes: int | None
    axis: str
    """`workers`, `batch_per_worker`, `global_batch` or `model_size`. Or `link`, in bits a second, along which it is
    efficiency that crosses the minimum."""
    status: Literal["crosses", "always", "never", "inconclusive"]
    """`always` and `never` faster than the baseline, within the range measured."""
    faster_side: Literal["above", "below"] | None = None
    value: float | None = None
    """None unless it crosses on an axis of numbers."""
    low: float | None = None
    """None where the data set no bound on this side."""
    high: float | None = None
    between: tuple[Any, Any] | None = None
    """The measured values on either side of the crossing that have a clear verdict."""
    measured: tuple[Any, ...] = ()
    """The axis's values, in order."""
    text: str = ""
    """All this as a clause: `2 workers break even from about 90 samples per worker (70 to 120)`."""


@dataclass(frozen=True)
class Prediction:
    key: dict[str, Any]
    """The curve that it lies on."""
    workers: int
    nodes: int | None
    batch_per_worker: float | None
    samples_per_s: float | None = None
    low: float | None = None
    """`low` to `high` is an 80% interval for what a trial would measure."""
    high: float | None = None
    basis: Literal["measured", "interpolated", "extrapolated", "assumed_link", "rehearsed", "unknown"] = "unknown"
    reason: Note | None = None
    """Why the basis is `unknown`."""
    unit: str = "samples"
    notes: tuple[Note, ...] = ()
    """What the figure assumes."""
    warnings: tuple[Note, ...] = ()
    speedup: float | None = None
    """Over the fewest workers that were measured, on the same curve."""
