"""The tables of a results folder: every column, its type and its meaning."""

from dataclasses import dataclass
from typing import Literal

FORMAT_VERSION = 1
UNCHANGED = "unchanged"
"""The `fix` of the job that remedies are measured against."""
SWEPT_PREFIXES = ("params.", "options.", "env.")


@dataclass(frozen=True)
class Column:
    name: str
    type: Literal["int", "float", "bool", "text", "time", "swept"]
    """`swept` takes the type of the user's values: whole numbers, numbers, booleans, or else text."""
    doc: str


SETTINGS = (
    Column("workload", "text", "The built-in's name, the job's reference, or the script line."),
    Column("backend", "text", "The backend. For a script, as observed, which may be `deepspeed`."),
    Column("device", "text", "`cpu` or `gpu`."),
    Column("accelerator_type", "text", "The kind of GPU that was asked for."),
    Column(
        "precision",
        "text",
        "`fp32`, `tf32`, `bf16` or `fp16`. For a script, as observed: null unless the trial is `ok`.",
    ),
    Column("scaling", "text", "`weak` holds `batch_per_worker` along the curve; `strong` holds `global_batch`."),
    Column("workers", "int", "Devices, each with its process."),
    Column("nodes", "int", "Nodes that the workers ran on."),
    Column("batch_per_worker", "int", "One worker's batch in one forward pass."),
    Column("max_batch", "bool", "True where that is the largest that fits."),
    Column("global_batch", "int", "`batch_per_worker` x `replicas` x `grad_accumulation`."),
    Column("grad_accumulation", "int", "Batches per optimizer step."),
    Column("auto_accumulation", "bool", "Both batch keys are held along the curve, and accumulation varies."),
    Column("model_size", "swept", "As given to the workload."),
    Column("cpus_per_worker", "float", "CPUs reserved for each worker."),
    Column("basis", "text", "`measured`, [`rehearsed`](rehearsing.md) on one device, or [`simulated`](simulated-gpu.md)."),
    Column("gpu_type", "text", "The type of the simulated GPU."),
    Column("link", "text", "In a rehearsal, the link between nodes."),
    Column("node_link", "text", "In a rehearsal, the link inside a node."),
)

MEASUREMENTS = (
    Column("format_version", "int", "The version of this table's format."),
    Column("trial_id", "text", "`<point_id>-<repeat>`. The trial's output is in `logs/<trial_id>.log`."),
    Column("point_id", "text", "The same for every repeat of one point."),
    Column("repeat", "int", "The round, from 0. A curve's trials of one round ran one after another."),
    Column(
        "stage",
        "text",
        "In `tune`: `first`, `survey`, `search`, or one that begins with `seeded`, `confirm` or `suggest`.",
    ),
    Column("looks", "int", "How many times the data may be examined before repeats stop: 3 without `repeats`, else 1."),
    Column("status", "text", "`ok`, `oom`, `failed`, `timeout` or `skipped`."),
    Column("error", "text", "Why the status is not `ok`."),
    Column("warnings", "text", "Doubts about an `ok` trial, one a line."),
    Column("notes", "text", "What the tool changed or could not do in this trial, one a line."),
    Column("disturbance", "text", "What disturbed the machine from the timed window on, and how much, one a line."),
    Column(
        "retakes", "int", "How many more times a disturbed trial was measured. The row is the least disturbed take."
    ),
    Column("unit", "text", "What `samples_per_s` counts."),
    Column("samples_per_s", "float", "Units consumed by all ranks, over the wall time of the timed window."),
    Column("whole_run_samples_per_s", "float", "In a trial of a remedy: with all that recurs between the steps."),
    Column("tokens_per_s", "float", "The same in tokens, padding included, for a language model."),
    Column(
        "flops_per_step",
        "float",
        "Of all workers, by torch's counter, with no recomputation. Where memory is estimated.",
    ),
    Column(
        "mfu", "float", "Those FLOPs a second, over the GPUs' dense peak at this precision. Null on an unknown GPU."
    ),
    Column("step_time_s", "float", "The timed window's wall time over its optimizer steps."),
    Column("data_wait_s", "float", "Time a step spent waiting for its batches: the mean over ranks and steps."),
    Column("steps", "int", "Optimizer steps in the timed window."),
    Column("samples_per_step", "float", "Units that all ranks together really trained on in a step."),
    Column("replicas", "int", "Groups of workers that each have a batch of their own."),
    Column("tensor_parallel", "int", "Workers over which each layer is split."),
    Column("pipeline_parallel", "int", "Workers over which the layers are spread."),
    Column("mesh", "text", "Where the sweep sets `tensor_parallel`: `4 replicas x 2 tensor`."),
    Column("counted_batch", "int", "A script's fullest batch in one forward pass of one worker."),
    Column("counted_accumulation", "int", "How many such batches its fullest step held."),
    Column(
        "start_id",
        "text",
        "The `trial_id` in whose processes it ran. Repeats of a script that is slow to start share one.",
    ),
    Column("setup_s", "float", "From the start of the process to its first step: building the job and connecting."),
    Column("warmup_s", "float", "From the first step to the timed window, tracing included."),
    Column("trial_s", "float", "Wall time of the whole trial, diagnostic windows included."),
    Column("parameters", "int", "Trainable parameters of the model."),
    Column("gradient_bytes", "int", "Size of one worker's gradients, before any compression."),
    Column("loss", "float", "The last loss on rank 0."),
    Column("weights", "text", "In a seeded trial of `tune`: a sample of the final weights, as a JSON list."),
    Column("same_samples", "bool", "Two ranks read the same batches."),
    Column("distinct_share", "float", "The share of the ranks whose first batch no earlier rank had too."),
    Column("asynchronous", "bool", "Workers update the model without waiting for each other."),
    Column("servers", "int", "Parameter servers, which cost as workers do."),
    Column("threads_per_worker", "int", "Compute threads of each worker."),
    Column("transport", "text", "What carried the gradients, with the links that NCCL chose: `nccl (NVLink, TCP)`."),
    Column(
        "traffic",
        "text",
        "JSON, for a sharded or split job: a step's `calls`, `bytes` and `bytes_between_nodes` on rank 0, under "
        "`gradient_sync`, `weight_gathers` and `tensor_parallel`.",
    ),
    Column("link_bits_per_s", "float", "In a rehearsal, the rate of `link`: nominal where it has one."),
    Column("link_error", "float", "In a rehearsal, the share by which the link model's error can move the step."),
    Column("assumes", "text", "What a rehearsed trial assumes, a sentence a line."),
    Column("placement", "text", "Workers by node: `10.0.0.1:4, 10.0.0.2:4`."),
    Column("hardware", "text", "The GPUs used, or else the processors; unlike kinds are joined by ` + `."),
    Column(
        "peak_memory_bytes",
        "int",
        "The highest peak of any rank: GPU memory on GPUs. On CPUs, resident memory, or in a sweep over "
        "[layouts](large-models.md) that of a PyTorch job's tensors.",
    ),
    Column("estimated_memory_bytes", "int", "That peak, as estimated on fake tensors before the trial."),
    Column("estimated_weights_bytes", "int", "A worker's share of the weights. Like the next four, at its own peak."),
    Column("estimated_gradients_bytes", "int", "Its gradients."),
    Column("estimated_optimizer_bytes", "int", "Its optimizer's state."),
    Column("estimated_activations_bytes", "int", "All that grows with the batch."),
    Column("estimated_buffers_bytes", "int", "The rest: gathered weights, casts, DDP's buckets and temporaries."),
    Column("cpu_cores_used", "float", "CPU time over wall time in the timed window, per worker, loaders included."),
    Column(
        "gpu_utilization",
        "text",
        "JSON list: for each GPU, the share of the timed window in which any kernel ran, as NVML gives it. Waiting for "
        "another rank inside NCCL counts, so a low figure shows an idle GPU, but a high one no useful work.",
    ),
    Column("started_at", "time", "When the trial started, in UTC."),
)

TRIALS = SETTINGS + MEASUREMENTS
OBSERVED = {"hardware", "replicas", "tensor_parallel", "pipeline_parallel"}
"""In a sweep these are measurements. In somebody's table they are part of what was compared."""

STEPS = (
    Column("format_version", "int", "The version of this table's format."),
    Column("trial_id", "text", "The trial."),
    Column("rank", "int", "The training process."),
    Column("step", "int", "From 0, warm-up included."),
    Column("warmup", "bool", "The step is not in the steady figure: warm-up, or a pause."),
    Column("step_time_s", "float", "Time since the end of the step before."),
    Column("data_wait_s", "float", "The part of it spent waiting for batches."),
    Column("samples", "int", "Units that this rank trained on."),
)

DIAGNOSTICS = (
    Column("format_version", "int", "The version of this table's format."),
    Column("trial_id", "text", "The trial in whose processes the window ran."),
    Column(
        "window",
        "text",
        "`train`: the timed window itself. `replay`: batches replayed from device memory. `apart`: real data, no "
        "gradient sync. `apart_replay`: neither. `solo`: replayed on one worker while the others rest. "
        "`without_<kind>`: replayed, with one kind of `traffic` left out.",
    ),
    Column("rank", "int", "The training process."),
    Column("node", "text", "The address of its node."),
    Column("steps", "int", "Steps timed."),
    Column("step_time_s", "float", "This rank's mean step."),
    Column("data_wait_s", "float", "This rank's mean wait for data."),
    Column("slowest_step_time_s", "float", "The mean, over steps, of that step's slowest rank. The same on each rank."),
)

FIXES = (
    Column("fix", "text", "The remedy's name, or `unchanged` for the job that it is measured against."),
    Column("fix_of", "text", "The `point_id` that it is a remedy for."),
    *TRIALS,
)

LINKS = (
    Column("format_version", "int", "The version of this table's format."),
    Column("device", "text", "`cpu` or `gpu`."),
    Column("transport", "text", "The collective library that was timed, and the links that NCCL chose."),
    Column("workers", "int", "Ranks in the all-reduce."),
    Column("nodes", "int", "Nodes that they ran on."),
    Column("message_bytes", "int", "Size of the tensor. The smallest gives the latency."),
    Column("all_reduce_s", "float", "Median time of one all-reduce."),
    Column("bus_bytes_per_s", "float", "`message_bytes` x 2(N-1)/N over `all_reduce_s`: what one link carries."),
)

WHOLE_RUN = (
    Column("format_version", "int", "The version of this table's format."),
    Column("point_id", "text", "The point that was watched."),
    Column("watched_steps", "int", "Steps watched. Rarer work, unless a trainer declares it, was not seen."),
    Column("watched_s", "float", "The time that they took."),
    Column("settled_steps", "int", "The length of a long warm-up, which the point's trials wait out."),
    Column("drift", "float", "The last third's step over the first third's, if it was still changing."),
    Column("uneven", "bool", "Steps vary so much that the watch adds to the trials' estimate of their mean."),
    Column("step_time_s", "float", "The steady step, as a timed window would have read it in the watch."),
    Column("recurring_s", "float", "What the whole run adds to that."),
    Column("validation_s", "float", "Validation, spread over the steps of its period."),
    Column("checkpoint_s", "float", "Checkpoints, likewise."),
    Column("loader_start_s", "float", "Restarting the training loader, likewise."),
    Column("other_s", "float", "Other pauses, and other work between epochs, likewise."),
    Column("epoch_steps", "float", "Steps in a true epoch."),
    Column("checkpoint_bytes", "int", "The most that a rank wrote for one checkpoint."),
)

SITES = (
    Column("format_version", "int", "The version of this table's format."),
    Column("point_id", "text", "The point that was watched."),
    Column("file", "text", "Relative to the script's folder, or to the sweep's for a job."),
    Column("line", "int", "From 1."),
    Column("code", "text", "The line's text."),
    Column(
        "kind",
        "text",
        "What its time went to: `compute`, `backward`, `sync`, `input`, `loader_start`, `validation`, `checkpoint` or "
        "`pause`. With no time: a `collective` that it calls, a `setting` that it makes, or mere `context`.",
    ),
    Column("time_s", "float", "A step, with recurring work spread over its period."),
    Column("operation", "text", "The collective, or the kind of cost that the setting answers for."),
    Column("calls", "float", "Of the collective, a step."),
    Column("bytes", "float", "That rank 0 gave to it, a step."),
)

TABLES = {
    "trials": TRIALS,
    "steps": STEPS,
    "diagnostics": DIAGNOSTICS,
    "fixes": FIXES,
    "links": LINKS,
    "whole_run": WHOLE_RUN,
    "sites": SITES,
}
