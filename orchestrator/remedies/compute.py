"""The remedies for time that goes to the step itself."""

from typing import Any

from orchestrator.remedies.case import Case
from orchestrator.remedies.conditions import ALWAYS, Condition, proved_by
from orchestrator.remedies.remedy import Facts, Remedy
from orchestrator.remedies.routes import argument, key, when
from orchestrator.spec.point import Point
from orchestrator.spec.tuning import PROVED, STEPS_PER_EXECUTION, UNPROVED, Built, Edit, Finding, Survey

MICRO_BATCH = "micro_batch"
"""The remedy whose value is the size of a micro-batch, and which so changes how many of them make a step."""


def _thread_counts(facts: Facts, case: Case) -> list[int]:
    """Return the thread counts to try: all cores, one, and half the cores, without the present count."""
    now = facts.get("threads", case.point.threads)
    cores = facts.get("cores", 1)
    return [count for count in dict.fromkeys([cores, 1, cores // 2]) if count not in (0, now)]


def _thread_keys(point: Point, threads: int) -> dict[str, Any]:
    """Return the sweep key that sets OMP_NUM_THREADS for a job, or nothing for a script, which is patched."""
    return {"env.OMP_NUM_THREADS": str(threads)} if Case(point).is_job else {}


def _twice_the_cpus(_: Facts, case: Case) -> list[float]:
    cpus = 2 * case.point.cpus_per_worker
    return [int(cpus) if cpus % 1 == 0 else cpus]


def _collects_much_garbage(facts: Facts, _: Case) -> bool:
    return bool(facts.get("gc_share", 0) > 0.01)


def _is_unfused(facts: Facts, case: Case) -> bool:
    """Return whether the optimizer uses neither `fused` nor `foreach`, and may be switched to `fused`."""
    # Hugging Face's `optim` names the optimizer too, so it may only replace the same one.
    if any(trainer.facts.get("optim") != "adamw_torch" for trainer in case.built("hugging_face")):
        return False
    return not facts.get("fused") and not facts.get("foreach")


def _runs_short_steps_singly(facts: Facts, case: Case) -> bool:
    return (facts.get("steps_per_execution") or 1) == 1 and case.step_time_s < 0.02


def _micro_batch_sizes(_: Facts, case: Case) -> list[int]:
    """Offer the whole step as one batch, and twice and half the present size, where they divide a step's samples."""
    now = case.micro_batches
    sizes = dict.fromkeys([now.samples_per_step, now.size * 2, now.size // 2])
    return [size for size in sizes if size not in (0, now.size) and now.samples_per_step % size == 0]


def _micro_batch_keys(point: Point, size: int) -> dict[str, Any]:
    """Return the sweep keys for a micro-batch of `size`, with accumulation set to keep the global batch."""
    if not point.batch_per_worker:
        return {}
    return {"batch_per_worker": size, "grad_accumulation": point.batch_per_worker * point.grad_accumulation // size}


def _takes_bfloat16(survey: Survey, built: Built) -> Finding:
    """Judge whether the code that reads the model's outputs can cope with bfloat16 autocast.

    A job's loop and Hugging Face's return float32. Lightning's steps see bfloat16, which NumPy refuses.
    """
    if survey.of("hugging_face") or built.facts.get("is_job"):
        return PROVED
    if survey.of("lightning"):
        return proved_by("no_numpy")(survey, built)
    return UNPROVED


def _takes_any_strides(survey: Survey, model: Built) -> Finding:
    """Judge whether the model can be made channels-last: it is not yet wrapped, and no code relies on strides.

    DDP lays out its buckets when it is built, and scrambles the gradients of weights that are reordered later.
    """
    if model.facts.get("wrapped"):
        return Finding("unproved", "the model is wrapped before the optimizer is built")
    return proved_by("any_strides")(survey, model)


def _has_no_batch_norm(survey: Survey, _: Built) -> Finding:
    models = survey.of("model") + survey.of("keras_job")
    if any(model.facts.get("batch_norm") for model in models):
        return Finding("unproved", "the model has batch normalisation")
    return PROVED if models else UNPROVED


COMPUTE = (
    Remedy(
        "num_threads",
        causes=("contention",),
        advice="Give each worker's compute {value} of the threads, so that their pools do not fight for the cores.",
        about="setup",
        values=_thread_counts,
        routes=[
            argument("threads", "num", position=0),
            _thread_keys,
            Edit("setup", "torch.set_num_threads({value})", imports="import torch"),
        ],
        condition=Condition("no result depends on the number of threads", proved_by("threads_unread")),
    ),
    Remedy(
        "more_cpus",
        causes=("input", "contention"),
        advice="Reserve {value} CPUs for each worker, if the nodes have them.",
        values=_twice_the_cpus,
        routes=[key("cpus_per_worker")],
        changes="hardware",
    ),
    Remedy(
        "gc_freeze",
        causes=("gc",),
        advice="Keep what set-up made out of Python's garbage collections.",
        about="setup",
        values=when(_collects_much_garbage),
        routes=[Edit("setup", "gc.freeze()", imports="import gc")],
        condition=Condition("nothing that set-up made has to be freed later", proved_by("set_up_once")),
    ),
    Remedy(
        "gc_threshold",
        causes=("gc",),
        advice="Have Python collect garbage less often.",
        about="setup",
        values=when(_collects_much_garbage),
        routes=[Edit("setup", "gc.set_threshold(100_000)", imports="import gc")],
        condition=Condition("the garbage that gathers between two collections fits in memory"),
    ),
    Remedy(
        "fused",
        causes=("compute", "launch"),
        advice="Update all the weights in one fused kernel.",
        about="optimizer",
        values=when(_is_unfused),
        routes=[Edit("hugging_face", "'adamw_torch_fused'", "optim"), argument("optimizer", "fused")],
        condition=Condition(
            "the optimizer is PyTorch's own, its gradients stay dense, and no older state is loaded beside a scaler",
            proved_by("fusable", "weights_fixed", "resumable_fused"),
        ),
    ),
    Remedy(
        "steps_per_execution",
        causes=("compute",),
        advice="Run {value} steps in each call from Python. Callbacks then hear only of the last.",
        about="compile",
        values=when(_runs_short_steps_singly, STEPS_PER_EXECUTION),
        routes=[argument("compile", "steps_per_execution")],
        condition=Condition(
            "no callback acts on single steps, and every given number of steps is a multiple of the value",
            proved_by("steps_unwatched"),
        ),
    ),
    Remedy(
        "compiled_step",
        causes=("small_batch", "unexplained"),
        advice="Train with one compiled step, in place of Keras's own loop.",
        values=when(lambda _, case: case.option("loop") not in (None, "step"), "step"),
        routes=[key("options.loop")],
        condition=ALWAYS,
    ),
    Remedy(
        "tf32",
        causes=("compute",),
        advice="Multiply matrices in TF32.",
        values=when(lambda _, case: case.gpu and case.precision == "fp32"),
        routes=[
            key("precision", fixed="tf32"),
            argument("hugging_face", "tf32"),
            Edit("setup", "torch.set_float32_matmul_precision('high')", imports="import torch"),
        ],
        changes="numerics",
        condition=ALWAYS,
    ),
    Remedy(
        "bf16",
        causes=("compute",),
        advice="Compute the forward pass in bfloat16, as under torch.autocast.",
        values=when(lambda _, case: case.precision in ("fp32", "tf32")),
        routes=[
            key("precision", fixed="bf16"),
            argument("hugging_face", "bf16"),
            Edit("lightning", "'bf16-mixed'", "precision"),
            Edit(  # On the class, since a copy of the model would share a function that is bound to the original.
                "model",
                "type({model}).forward = torch.autocast({device!r}, torch.bfloat16)(type({model}).forward)",
                imports="import torch",
            ),
        ],
        changes="numerics",
        condition=Condition("all that reads the model's outputs takes bfloat16", _takes_bfloat16),
    ),
    Remedy(
        "compile",
        causes=("compute", "launch"),
        advice="Compile the model, with torch.compile or XLA. Start-up takes longer.",
        values=when(lambda _, case: not case.option("compile")),
        routes=[
            key("options.compile"),
            argument("hugging_face", "torch_compile"),
            argument("compile", "jit_compile"),
            Edit("model", "{model}.compile()"),
        ],
        changes="numerics",
        slow_to_start=True,
        condition=Condition(
            "the model gets no hook later, and is neither exported nor differentiated twice", proved_by("compilable")
        ),
    ),
    Remedy(
        "channels_last",
        causes=("compute",),
        advice="Keep the convolutions' weights in channels-last order.",
        about="model",
        values=when(lambda facts, _: facts["convolutions"]),
        routes=[Edit("model", "{model}.to(memory_format=torch.channels_last)", imports="import torch")],
        changes="numerics",
        condition=Condition(
            "it is done before DDP or FSDP wraps the model, and no code needs a contiguous tensor, as view does",
            _takes_any_strides,
        ),
    ),
    Remedy(
        MICRO_BATCH,
        causes=("compute",),
        advice="Train on {value} samples at a time, at the same global batch.",
        values=_micro_batch_sizes,
        routes=[
            _micro_batch_keys,
            argument("hugging_face", "per_device_train_batch_size"),
            Edit("hugging_face", "{steps}", "gradient_accumulation_steps"),
        ],
        changes="batch",
        condition=Condition("no layer mixes the samples of a batch", _has_no_batch_norm),
    ),
)
