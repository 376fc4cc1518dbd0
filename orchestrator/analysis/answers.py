"""The records that the analysis answers with. None is unknown, and intervals are 95%.

They hold notes, not sentences. `report/document.py` turns them into the JSON.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from orchestrator.spec.causes import CAUSES
from orchestrator.spec.note import Note
from orchestrator.spec.site import CostSource, Site

Verdict = Literal["baseline", "same", "faster", "slower", "inconclusive"]

MIN_EFFICIENCY = 0.7
"""By default, no worker count that is less efficient is recommended."""


def is_efficient(efficiency: float | None, min_efficiency: float) -> bool:
    return (efficiency or 0) >= min_efficiency - 1e-9  # Exactly 70% must not lose to rounding.


class Scale(NamedTuple):
    """Where a point lies on its curve."""

    workers: int
    nodes: int | None


PredictionBasis = Literal[
    "measured", "recorded", "interpolated", "extrapolated", "assumed_link", "rehearsed", "simulated", "unknown"
]


@dataclass(frozen=True)
class Cost:
    """The seconds a step that one point loses to one cause, against perfect scaling."""

    point_id: str | None
    cause: str
    """A name in `spec.causes.CAUSES`."""
    seconds: float
    """It can be negative: a gain, or noise."""
    low: float | None
    high: float | None
    source: CostSource
    """The diagnostic windows are an `experiment`, and the profile takes `samples`."""
    file: str | None = None
    """With `line`, the costliest of the point's sites that has this cause."""
    line: int | None = None
    significant: bool = False
    """Whether it is large and sure enough to be among the point's `causes`."""
    overlaps: bool = False
    """Whether the point's other costs already hold this time. Those that do not overlap add up."""


@dataclass(frozen=True)
class Fix:
    """A remedy for one point, and what it gained if it was tried."""

    name: str
    advice: Note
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
    error: Note | str | None = None
    """Why the gain of a remedy that was tried could not be measured."""


@dataclass(frozen=True)
class CurveFinding:
    """Something worth knowing about a curve that its speed-ups do not show."""

    kind: Literal[
        "waits_for_data",
        "slow_input",
        "same_samples",
        "start_up",
        "separate_experiments",
        "overhead",
        "library_time",
        "heavy_line",
        "unused_parameters",
        "host_syncs",
        "repeated_sync",
    ]
    text: Note
    workers: int
    nodes: int | None


@dataclass(frozen=True)
class Steady:
    """A point's figures from its steady steps alone, without the work that recurs between them."""

    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    efficiency: float | None = None
    verdict: Verdict | None = None


@dataclass(frozen=True)
class WholeRun:
    """What a point's run consists of: its steps, and all that recurs between them."""

    step_s: float
    """A steady step, plus the recurring work spread over its period."""
    samples_per_step: float
    distinct_share: float
    """The share of a step's samples that are not copies of another rank's."""
    epoch_s: float | None
    passes_per_epoch: float
    profiled_steps: int
    share: dict[str, float]
    """Of the run: `steps`, and the `part` of each recurring cause."""
    repeats_can_settle: bool
    """False where the error of the recurring work, which repeats do not narrow, rules out a clear verdict."""
    unseen: tuple[Note, ...] = ()
    """The work that is known, or suspected, and that the figures leave out."""


@dataclass(frozen=True)
class Loading:
    """What a profile saw of a point's data loading, by which its remedies are chosen."""

    stage: str | None
    """That of its costliest line: `sampler`, `storage`, `decoding` or `collating`."""
    shared: bool
    """Whether it takes longer with more ranks."""
    loader: dict[str, Any]
    """The training loader's settings."""


@dataclass(frozen=True)
class CurvePoint:
    """One worker count of a curve. With no `ok` trial, it has only its settings, `status` and `error`.

    It has one verdict. Throughput, speed-up, efficiency and `verdict` are the whole run's where the point was
    profiled, and otherwise those of the steady steps, which `steady` keeps in either case.
    """

    workers: int
    nodes: int | None
    point_id: str | None = None
    batch_per_worker: float | None = None
    global_batch: float | None = None
    grad_accumulation: int | None = None
    status: str = "ok"
    """`ok` if any of its trials is."""
    error: Note | str | None = None
    repeats: int = 0
    """Its `ok` trials."""
    samples_per_s: float | None = None
    """In a whole run, a sample that several ranks train on in one step counts once."""
    tokens_per_s: float | None = None
    step_time_s: float | None = None
    """Of a steady step."""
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
    """Of the steady steps, against the fastest placement of the previous worker count."""
    efficiency: float | None = None
    verdict: Verdict | None = None
    steady: Steady = Steady()
    bottleneck: str | None = None
    """The largest entry of `step_breakdown_s`."""
    step_breakdown_s: dict[str, float] | None = None
    """`input`, `compute`, `communication`, `contention` and `straggler`, as far as they were separated. The rest
    is `unexplained`, or with no one-worker baseline `compute_and_communication`. They add up to `step_time_s`."""
    cause: str | None = None
    """The first of `causes`, or `none`. None where nothing was measured that could tell."""
    ideal_step_time_s: float | None = None
    """The steady step under perfect scaling. With all of `step_costs`, it adds up to `step_time_s`."""
    costs: tuple[Cost, ...] = ()
    causes: tuple[str, ...] = ()
    """The causes of the significant costs, the largest first."""
    evidence: tuple[Note, ...] = ()
    """The first says why, where there is a cause."""
    fixes: tuple[Fix, ...] = ()
    whole_run: WholeRun | None = None
    phases: dict[str, float] | None = None
    """The seconds of `step_time_s` in each of `spec.call_tree.PHASES`."""
    sites: tuple[Site, ...] = ()
    """Those that would save most come first."""
    loading: Loading | None = None
    mfu: float | None = None
    communication_s: dict[str, float] | None = None
    """For a sharded or split job, its communication by kind: `gradient_sync`, `weight_gathers`, `tensor_parallel`."""
    traffic: dict[str, dict[str, int]] | None = None
    """The bytes sent in a step, by kind. It and the next four mirror the trials' columns of the same names."""
    basis: str = "measured"
    assumes: tuple[str, ...] = ()
    link_error: float | None = None
    link_bits_per_s: float | None = None
    fits: bool | None = None
    """False if it ran out of memory, or would."""
    step_time_low_s: float | None = None
    """With the next, the 80% interval of a step on a priced, simulated GPU. All that follow are known only there."""
    step_time_high_s: float | None = None
    bound: str | None = None
    """`device`, `host`, `loader` or `link`."""
    reserved_memory_bytes: int | None = None
    """It and the next four mirror the trials' columns of the same names."""
    device_s: float | None = None
    host_s: float | None = None
    exposed_link_s: float | None = None
    device_error: float | None = None

    @property
    def scale(self) -> Scale:
        return Scale(self.workers, self.nodes)

    @property
    def step_costs(self) -> dict[str, Cost]:
        """The costs within a steady step that add up to its loss, by cause."""
        within = (cost for cost in self.costs if not (cost.overlaps or CAUSES[cost.cause].part))
        return {cost.cause: cost for cost in within}

    @property
    def worth_repeating(self) -> bool:
        """Whether the verdict is inconclusive, and more trials could settle it."""
        if self.verdict != "inconclusive":
            return False
        return self.whole_run is None or self.whole_run.repeats_can_settle

    @property
    def main_traffic(self) -> str | None:
        """The kind of communication that takes longest, where the kinds were timed apart."""
        if not self.communication_s:
            return None
        return max(self.communication_s, key=self.communication_s.__getitem__)


@dataclass(frozen=True)
class Curve:
    """Points that differ only in their workers and nodes."""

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
    notes: tuple[Note, ...] = ()
    """Limits of this curve's verdicts. `Summary.warnings` has them too."""
    findings: tuple[CurveFinding, ...] = ()
    """The most pressing first. `waits_for_data` comes before the verdict."""

    @property
    def measured(self) -> tuple[CurvePoint, ...]:
        return tuple(point for point in self.points if point.status == "ok")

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
        for point in self.points:
            if point.workers == workers and point.nodes == nodes:
                return point
        return None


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
    """Why the runner-up among the clearly slower layouts is slower, if communication explains it."""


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
    text: Note | str = ""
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
    basis: PredictionBasis = "unknown"
    reason: Note | None = None
    """Why the basis is `unknown`."""
    unit: str = "samples"
    notes: tuple[Note, ...] = ()
    """What the figure assumes."""
    warnings: tuple[Note, ...] = ()
    speedup: float | None = None
    """Over the fewest workers that were measured, on the same curve."""
