"""The tables of a results folder: every column, its type and its meaning."""

from dataclasses import dataclass
from typing import Literal

FORMAT_VERSION = 1
UNCHANGED = "unchanged"
"""The `fix` of the job that remedies are measured against."""
SWEPT_PREFIXES = ("params.", "options.", "env.")


@dataclass(frozen=True)
class ColumnSpec:
    name: str
    type: Literal["int", "float", "bool", "text", "time", "swept"]
    """`swept` takes the type of the user's values: whole numbers, numbers, booleans, or else text."""
    doc: str


SETTINGS = (
    ColumnSpec("workload", "text", "The built-in's name, the job's reference, or the script line."),
    ColumnSpec("backend", "text", "The backend. For a script, as observed, which may be `deepspeed`."),
    ColumnSpec("device", "text", "`cpu` or `gpu`."),
    ColumnSpec("accelerator_type", "text", "The kind of GPU that was asked for."),
    ColumnSpec(
        "precision",
        "text",
        "`fp32`, `tf32`, `bf16` or `fp16`. For a script, as observed: null unless the trial is `ok`.",
    ),
    ColumnSpec("scaling", "text", "`weak` holds `batch_per_worker` along the curve; `strong` holds `global_batch`."),
    ColumnSpec("workers", "int", "Devices, each with its process."),
    ColumnSpec("nodes", "int", "Nodes that the workers ran on."),
    ColumnSpec("batch_per_worker", "int", "One worker's batch in one forward pass."),
    ColumnSpec("max_batch", "bool", "True where that is the largest that fits."),
    ColumnSpec("global_batch", "int", "`batch_per_worker` x `replicas` x `grad_accumulation`."),
    ColumnSpec("grad_accumulation", "int", "Batches per optimizer step."),
    ColumnSpec("auto_accumulation", "bool", "Both batch keys are held along the curve, and accumulation varies."),
    ColumnSpec("model_size", "swept", "As given to the workload."),
    ColumnSpec("cpus_per_worker", "float", "CPUs reserved for each worker."),
    ColumnSpec(
        "basis",
        "text",
        "`measured`, [`recorded`](recording.md), or [`rehearsed` or `simulated`](rehearsing.md).",
    ),
    ColumnSpec("gpu_type", "text", "The type of the simulated GPU."),
    ColumnSpec("link", "text", "In a rehearsal, the link between nodes."),
    ColumnSpec("node_link", "text", "In a rehearsal, the link inside a node."),
)

MEASUREMENTS = (
    ColumnSpec("format_version", "int", "The version of this table's format."),
    ColumnSpec("trial_id", "text", "`<point_id>-<repeat>`. The trial's output is in `logs/<trial_id>.log`."),
    ColumnSpec("point_id", "text", "The same for every repeat of one point."),
    ColumnSpec("repeat", "int", "The round, from 0. A curve's trials of one round ran one after another."),
    ColumnSpec(
        "stage",
        "text",
        "In `tune`: `first`, `survey`, `search`, or one that begins with `seeded`, `confirm` or `suggest`.",
    ),
    ColumnSpec(
        "looks", "int", "How many times the data may be examined before repeats stop: 3 without `repeats`, else 1."
    ),
    ColumnSpec("status", "text", "`ok`, `oom`, `failed`, `timeout` or `skipped`."),
    ColumnSpec("error", "text", "Why the status is not `ok`."),
    ColumnSpec("warnings", "text", "Doubts about an `ok` trial, one a line."),
    ColumnSpec("notes", "text", "What the tool changed or could not do in this trial, one a line."),
    ColumnSpec("disturbance", "text", "What disturbed the machine from the timed window on, and how much, one a line."),
    ColumnSpec(
        "retakes", "int", "How many more times a disturbed trial was measured. The row is the least disturbed take."
    ),
    ColumnSpec("unit", "text", "What `samples_per_s` counts."),
    ColumnSpec("samples_per_s", "float", "Units consumed by all ranks, over the wall time of the timed window."),
    ColumnSpec("whole_run_samples_per_s", "float", "In a trial of a remedy: with all that recurs between the steps."),
    ColumnSpec("tokens_per_s", "float", "The same in tokens, padding included, for a language model."),
    ColumnSpec(
        "flops_per_step",
        "float",
        "Of all workers, by torch's counter, with no recomputation. Where memory is estimated.",
    ),
    ColumnSpec(
        "mfu", "float", "Those FLOPs a second, over the GPUs' dense peak at this precision. Null on an unknown GPU."
    ),
    ColumnSpec("step_time_s", "float", "The timed window's wall time over its optimizer steps."),
    ColumnSpec("data_wait_s", "float", "Time a step spent waiting for its batches: the mean over ranks and steps."),
    ColumnSpec("steps", "int", "Optimizer steps in the timed window."),
    ColumnSpec("samples_per_step", "float", "Units that all ranks together really trained on in a step."),
    ColumnSpec("replicas", "int", "Groups of workers that each have a batch of their own."),
    ColumnSpec("tensor_parallel", "int", "Workers over which each layer is split."),
    ColumnSpec("pipeline_parallel", "int", "Workers over which the layers are spread."),
    ColumnSpec("mesh", "text", "Where the sweep sets `tensor_parallel`: `4 replicas x 2 tensor`."),
    ColumnSpec("counted_batch", "int", "A script's fullest batch in one forward pass of one worker."),
    ColumnSpec("counted_accumulation", "int", "How many such batches its usual step held."),
    ColumnSpec(
        "start_id",
        "text",
        "The `trial_id` in whose processes it ran. Repeats of a script that is slow to start share one.",
    ),
    ColumnSpec("setup_s", "float", "From the start of the process to its first step: building the job and connecting."),
    ColumnSpec("warmup_s", "float", "From the first step to the timed window, tracing included."),
    ColumnSpec("trial_s", "float", "Wall time of the whole trial, diagnostic windows included."),
    ColumnSpec("parameters", "int", "Trainable parameters of the model."),
    ColumnSpec("gradient_bytes", "int", "Size of one worker's gradients, before any compression."),
    ColumnSpec("loss", "float", "The last loss on rank 0."),
    ColumnSpec("weights", "text", "In a seeded trial of `tune`: a sample of the final weights, as a JSON list."),
    ColumnSpec("same_samples", "bool", "Two ranks read the same batches."),
    ColumnSpec("distinct_share", "float", "The share of the ranks whose first batch no earlier rank had too."),
    ColumnSpec("asynchronous", "bool", "Workers update the model without waiting for each other."),
    ColumnSpec("servers", "int", "Parameter servers, which cost as workers do."),
    ColumnSpec("threads_per_worker", "int", "Compute threads of each worker."),
    ColumnSpec(
        "transport", "text", "What carried the gradients, with the links that NCCL chose: `nccl (NVLink, TCP)`."
    ),
    ColumnSpec(
        "traffic",
        "text",
        "JSON, for a sharded or split job: a step's `calls`, `bytes` and `bytes_between_nodes` on rank 0, under "
        "`gradient_sync`, `weight_gathers` and `tensor_parallel`.",
    ),
    ColumnSpec("link_bits_per_s", "float", "In a rehearsal, the rate of `link`: nominal where it has one."),
    ColumnSpec("link_error", "float", "In a rehearsal, the share by which the modelled link and waits may be off."),
    ColumnSpec("assumes", "text", "What a rehearsed trial assumes, a sentence a line."),
    ColumnSpec("device_s", "float", "With `--gpu-type`, the time of a step in which the GPU computes or copies."),
    ColumnSpec("host_s", "float", "With `--gpu-type`, that in which the host does not wait for the GPU."),
    ColumnSpec("exposed_link_s", "float", "With `--gpu-type`, that in which the GPU only waits for a collective."),
    ColumnSpec("device_error", "float", "The standard deviation of the logarithm of `device_s`."),
    ColumnSpec("reserved_memory_bytes", "int", "With `--gpu-type`, the most that torch's allocator held."),
    ColumnSpec("placement", "text", "Workers by node: `10.0.0.1:4, 10.0.0.2:4`."),
    ColumnSpec("hardware", "text", "The GPUs used, or else the processors; unlike kinds are joined by ` + `."),
    ColumnSpec(
        "peak_memory_bytes",
        "int",
        "The highest peak of any rank: GPU memory on GPUs. On CPUs, resident memory, or in a sweep over "
        "[layouts](jobs.md#large-models) that of a PyTorch job's tensors.",
    ),
    ColumnSpec("estimated_memory_bytes", "int", "That peak, as estimated on fake tensors before the trial."),
    ColumnSpec(
        "estimated_weights_bytes", "int", "A worker's share of the weights. Like the next four, at its own peak."
    ),
    ColumnSpec("estimated_gradients_bytes", "int", "Its gradients."),
    ColumnSpec("estimated_optimizer_bytes", "int", "Its optimizer's state."),
    ColumnSpec("estimated_activations_bytes", "int", "All that grows with the batch."),
    ColumnSpec("estimated_buffers_bytes", "int", "The rest: gathered weights, casts, DDP's buckets and temporaries."),
    ColumnSpec("cpu_cores_used", "float", "CPU time over wall time in the timed window, per worker, loaders included."),
    ColumnSpec(
        "gpu_utilization",
        "text",
        "JSON list: for each GPU, the share of the timed window in which any kernel ran, as NVML gives it. Waiting for "
        "another rank inside NCCL counts, so a low figure shows an idle GPU, but a high one no useful work.",
    ),
    ColumnSpec("started_at", "time", "When the trial started, in UTC."),
)

TRIALS = SETTINGS + MEASUREMENTS
OBSERVED = {"hardware", "replicas", "tensor_parallel", "pipeline_parallel"}
"""In a sweep these are measurements. In somebody's table they are part of what was compared."""

STEPS = (
    ColumnSpec("format_version", "int", "The version of this table's format."),
    ColumnSpec("trial_id", "text", "The trial."),
    ColumnSpec("rank", "int", "The training process."),
    ColumnSpec("step", "int", "From 0, warm-up included."),
    ColumnSpec("warmup", "bool", "The step is not in the steady figure: warm-up, or a pause."),
    ColumnSpec("step_time_s", "float", "Time since the end of the step before."),
    ColumnSpec("data_wait_s", "float", "The part of it spent waiting for batches."),
    ColumnSpec("samples", "int", "Units that this rank trained on."),
)

DIAGNOSTICS = (
    ColumnSpec("format_version", "int", "The version of this table's format."),
    ColumnSpec("trial_id", "text", "The trial in whose processes the window ran."),
    ColumnSpec(
        "window",
        "text",
        "`train`: the timed window itself. `replay`: batches replayed from device memory. `apart`: real data, no "
        "gradient sync. `apart_replay`: neither. `solo`: replayed on one worker while the others rest. "
        "`without_<kind>`: replayed, with one kind of `traffic` left out.",
    ),
    ColumnSpec("rank", "int", "The training process."),
    ColumnSpec("node", "text", "The address of its node."),
    ColumnSpec("steps", "int", "Steps timed."),
    ColumnSpec("step_time_s", "float", "This rank's mean step."),
    ColumnSpec("data_wait_s", "float", "This rank's mean wait for data."),
    ColumnSpec(
        "slowest_step_time_s", "float", "The mean, over steps, of that step's slowest rank. The same on each rank."
    ),
)

FIXES = (
    ColumnSpec("fix", "text", "The remedy's name, or `unchanged` for the job that it is measured against."),
    ColumnSpec("fix_of", "text", "The `point_id` that it is a remedy for."),
    *TRIALS,
)

EXPERIMENTS = (
    ColumnSpec(
        "fix", "text", "The setting that was reset, or `unchanged` and the setting that it is measured against."
    ),
    ColumnSpec("fix_of", "text", "The `point_id` of the job as it is."),
    *TRIALS,
)

LINKS = (
    ColumnSpec("format_version", "int", "The version of this table's format."),
    ColumnSpec("device", "text", "`cpu` or `gpu`."),
    ColumnSpec("transport", "text", "The collective library that was timed, and the links that NCCL chose."),
    ColumnSpec("workers", "int", "Ranks in the all-reduce."),
    ColumnSpec("nodes", "int", "Nodes that they ran on."),
    ColumnSpec("message_bytes", "int", "Size of the tensor. The smallest gives the latency."),
    ColumnSpec("all_reduce_s", "float", "Median time of one all-reduce."),
    ColumnSpec("bus_bytes_per_s", "float", "`message_bytes` x 2(N-1)/N over `all_reduce_s`: what one link carries."),
)

WHOLE_RUN = (
    ColumnSpec("format_version", "int", "The version of this table's format."),
    ColumnSpec("point_id", "text", "The point that was watched."),
    ColumnSpec("watched_steps", "int", "Steps watched."),
    ColumnSpec("watched_s", "float", "The time that they took."),
    ColumnSpec("settled_steps", "int", "The length of a long warm-up, which the point's trials wait out."),
    ColumnSpec("drift", "float", "The last third's step over the first third's, if it was still changing."),
    ColumnSpec("uneven", "bool", "Steps vary so much that the watch adds to the trials' estimate of their mean."),
    ColumnSpec("step_time_s", "float", "The steady step, as a timed window would have read it in the watch."),
    ColumnSpec("recurring_s", "float", "What the whole run adds to that."),
    ColumnSpec("stalls_s", "float", "What the few longest steady steps add to the mean of the others."),
    ColumnSpec("validation_s", "float", "Validation, spread over the steps of its period."),
    ColumnSpec("checkpoint_s", "float", "Checkpoints, likewise."),
    ColumnSpec("loader_start_s", "float", "Restarting the training loader, likewise."),
    ColumnSpec("other_s", "float", "Other pauses, and other work between epochs, likewise."),
    ColumnSpec("epoch_steps", "float", "Steps in a true epoch."),
    ColumnSpec("checkpoint_bytes", "int", "The size of the files of the largest checkpoint."),
    ColumnSpec(
        "work",
        "text",
        "JSON list: each piece of recurring work, with its `kind`, its `seconds`, its `period` in steps, the `basis` "
        "of that period, and how often it was `seen`. Work whose basis is `once` is in no other column.",
    ),
    ColumnSpec("unseen", "text", "JSON list: the branches that hold work and never ran, by `file`, `line` and `test`."),
)

SITES = (
    ColumnSpec("format_version", "int", "The version of this table's format."),
    ColumnSpec("point_id", "text", "The point that was watched."),
    ColumnSpec("file", "text", "Relative to the script's folder, or to the sweep's for a job."),
    ColumnSpec("line", "int", "From 1."),
    ColumnSpec("code", "text", "The line's text."),
    ColumnSpec(
        "kind",
        "text",
        "What its time went to: `compute`, `backward`, `sync`, `input`, `loader_start`, `validation`, `checkpoint` or "
        "`pause`. With no time: a `collective` that it calls, a `setting` that it makes, or mere `context`.",
    ),
    ColumnSpec("time_s", "float", "A step, with recurring work spread over its period."),
    ColumnSpec("operation", "text", "The collective, or the kind of cost that the setting answers for."),
    ColumnSpec("calls", "float", "Of the collective, a step."),
    ColumnSpec("bytes", "float", "That rank 0 gave to it, a step."),
    ColumnSpec("library", "bool", "The file is a library's, and is named by its module's path."),
    ColumnSpec(
        "stage",
        "text",
        "What most of its time is. For `input`: `sampler`, `storage`, `decoding`, `collating`, or a wait for loader "
        "`workers` that were not seen. Otherwise `compiling`, DDP's `buffers`, `replicas_in_turn`, or `overhead` "
        "outside the passes and the update.",
    ),
    ColumnSpec("late_rank", "int", "The one rank that works far longer here than the others."),
    ColumnSpec("in_turns", "bool", "The ranks work long here in different steps."),
    ColumnSpec("facts", "text", "JSON: the settings of the training loader that the line builds."),
)

BLAMED = (
    ColumnSpec("format_version", "int", "The version of this table's format."),
    ColumnSpec("point_id", "text", "The point that it was found on."),
    ColumnSpec("file", "text", "As in `sites.parquet`. Null for what no file sets."),
    ColumnSpec("line", "int", "From 1."),
    ColumnSpec("code", "text", "The line's text, or the setting."),
    ColumnSpec("kind", "text", "As a site's `kind` in the JSON."),
    ColumnSpec("source", "text", "What found it: an `experiment`, a `trace` or `samples`."),
    ColumnSpec("time_s", "float", "What it takes of a step."),
    ColumnSpec("lost_s", "float", "What it loses of a step, against perfect scaling."),
    ColumnSpec("saves_s", "float", "What removing it would gain a step."),
    ColumnSpec("what", "text", "What it does."),
    ColumnSpec("fix", "text", "What to change."),
    ColumnSpec("explains", "text", "The kinds of sampled site that show the same time. `library` is any in a library."),
    ColumnSpec("gain", "float", "In an experiment: the steady rate without the setting, over that with it."),
    ColumnSpec("gain_low", "float", "Its 95% interval, which allows for all the settings that were tried."),
    ColumnSpec("gain_high", "float", "The other end."),
)

STACKS = (
    ColumnSpec("format_version", "int", "The version of this table's format."),
    ColumnSpec("point_id", "text", "The point that was watched."),
    ColumnSpec("frames", "text", "JSON, the outermost first: `[function, file, line, is it a library's]` for each."),
    ColumnSpec("phase", "text", "`data`, `forward`, `backward`, `sync`, `optimizer`, `generation` or `other`."),
    ColumnSpec("time_s", "float", "Of a steady step, spent in the innermost frame."),
)

LINE_COUNTS = (
    ColumnSpec("format_version", "int", "The version of this table's format."),
    ColumnSpec("point_id", "text", "The point that was watched."),
    ColumnSpec("file", "text", "As in `sites.parquet`."),
    ColumnSpec("line", "int", "From 1."),
    ColumnSpec("caller", "text", "JSON: `[file, line]` of the line that was running when this one first did."),
    ColumnSpec("runs", "int", "How often it ran in the step."),
    ColumnSpec("operands", "text", "JSON: `[name, elements, [file, line] that made it]` for each tensor it read."),
    ColumnSpec("gathers", "bool", "It gathers from all ranks, itself or in what it calls."),
    ColumnSpec("repeated", "bool", "Its operands are the same on all ranks."),
)

TABLES = {
    "trials": TRIALS,
    "steps": STEPS,
    "diagnostics": DIAGNOSTICS,
    "fixes": FIXES,
    "experiments": EXPERIMENTS,
    "links": LINKS,
    "whole_run": WHOLE_RUN,
    "sites": SITES,
    "blamed": BLAMED,
    "stacks": STACKS,
    "line_counts": LINE_COUNTS,
}
