"""The remedies for time that goes to the step itself."""

from orchestrator.remedies import conditions
from orchestrator.remedies.remedy import Case, Facts, Remedy
from orchestrator.remedies.routes import argument, key, option, when
from orchestrator.spec.tuning import STEPS_PER_EXECUTION, Edit


def _micro_batches(facts: Facts, case: Case) -> list[int]:
    batch, steps = case.micro_batches
    sizes = dict.fromkeys([batch * steps, batch * 2, batch // 2]) if batch else {}
    return [size for size in sizes if size and size != batch and batch * steps % size == 0]


def _threads(facts: Facts, case: Case) -> list[int]:
    now, cores = facts.get("threads", case.point.threads), facts.get("cores", 1)
    return [count for count in dict.fromkeys([cores, 1, cores // 2]) if count not in (0, now)]


def _unfused(facts: Facts, case: Case) -> bool:
    """Hugging Face's `optim` names the optimizer too, so it may only replace the same one."""
    same = all(each.facts.get("optim") == "adamw_torch" for each in case.built("hugging_face"))
    return same and not facts.get("fused") and not facts.get("foreach")


COMPUTE = (
    Remedy(
        "num_threads",
        ("contention",),
        "Give each worker's compute {value} of the threads, so that their pools do not fight for the cores.",
        "setup",
        _threads,
        [
            argument("threads", "num", 0),
            lambda point, value: {"env.OMP_NUM_THREADS": str(value)} if Case(point).is_job else {},
            Edit("setup", "torch.set_num_threads({value})", imports="import torch"),
        ],
        as_fix="thread_limits",
        condition=conditions.THREADS_UNREAD,
    ),
    Remedy(
        "more_cpus",
        ("input", "contention"),
        "Reserve {value} CPUs for each worker, if the nodes have them.",
        values=lambda _, case: [int(cpus) if (cpus := 2 * case.point.cpus_per_worker) % 1 == 0 else cpus],
        routes=[key("cpus_per_worker")],
        changes="hardware",
    ),
    *(
        Remedy(
            name,
            ("gc",),
            advice,
            "setup",
            when(lambda facts, _: facts.get("gc_share", 0) > 0.01),
            [Edit("setup", code, imports="import gc")],
            condition=condition,
        )
        for name, advice, code, condition in (
            (
                "gc_freeze",
                "Keep what set-up made out of Python's garbage collections.",
                "gc.freeze()",
                conditions.SET_UP_ONCE,
            ),
            (
                "gc_threshold",
                "Have Python collect garbage less often.",
                "gc.set_threshold(100_000)",
                conditions.GARBAGE_FITS,
            ),
        )
    ),
    Remedy(
        "fused",
        ("compute",),
        "Update all the weights in one fused kernel.",
        "optimizer",
        when(_unfused),
        [Edit("hugging_face", "'adamw_torch_fused'", "optim"), argument("optimizer", "fused")],
        condition=conditions.FUSABLE,
    ),
    Remedy(
        "steps_per_execution",
        ("compute",),
        "Run {value} steps in each call from Python. Callbacks then hear only of the last.",
        "compile",
        when(
            lambda facts, case: (facts.get("steps_per_execution") or 1) == 1 and case.step_time_s < 0.02,
            STEPS_PER_EXECUTION,
        ),
        [argument("compile", "steps_per_execution")],
        condition=conditions.STEPS_UNWATCHED,
    ),
    Remedy(
        "compiled_step",
        ("small_batch", "unexplained"),
        "Train with one compiled step, in place of Keras's own loop.",
        values=when(lambda _, case: option(case, "loop") not in (None, "step"), "step"),
        routes=[key("options.loop")],
        condition=conditions.ALWAYS,
    ),
    Remedy(
        "tf32",
        ("compute",),
        "Multiply matrices in TF32.",
        values=when(lambda _, case: case.gpu and case.precision == "fp32"),
        routes=[
            key("precision", lambda _: "tf32"),
            argument("hugging_face", "tf32"),
            Edit("setup", "torch.set_float32_matmul_precision('high')", imports="import torch"),
        ],
        changes="numerics",
        condition=conditions.ALWAYS,
    ),
    Remedy(
        "bf16",
        ("compute",),
        "Compute the forward pass in bfloat16, as under torch.autocast.",
        values=when(lambda _, case: case.precision in ("fp32", "tf32")),
        routes=[
            key("precision", lambda _: "bf16"),
            argument("hugging_face", "bf16"),
            Edit("lightning", "'bf16-mixed'", "precision"),
            Edit(  # On the class, since a copy of the model would share a function that is bound to the original.
                "model",
                "type({model}).forward = torch.autocast({device!r}, torch.bfloat16)(type({model}).forward)",
                imports="import torch",
            ),
        ],
        changes="numerics",
        condition=conditions.TAKES_BFLOAT16,
    ),
    Remedy(
        "compile",
        ("compute",),
        "Compile the model, with torch.compile or XLA. Start-up takes longer.",
        values=when(lambda _, case: not option(case, "compile")),
        routes=[
            key("options.compile"),
            argument("hugging_face", "torch_compile"),
            argument("compile", "jit_compile"),
            Edit("model", "{model}.compile()"),
        ],
        changes="numerics",
        condition=conditions.COMPILABLE,
    ),
    Remedy(
        "channels_last",
        ("compute",),
        "Keep the convolutions' weights in channels-last order.",
        "model",
        when(lambda facts, _: facts["convolutions"]),
        [Edit("model", "{model}.to(memory_format=torch.channels_last)", imports="import torch")],
        changes="numerics",
        condition=conditions.ANY_STRIDES,
    ),
    Remedy(
        "micro_batch",
        ("compute",),
        "Train on {value} samples at a time, at the same global batch.",
        values=_micro_batches,
        routes=[
            lambda point, value: (
                {
                    "batch_per_worker": value,
                    "grad_accumulation": point.batch_per_worker * point.grad_accumulation // value,
                }
                if point.batch_per_worker
                else {}
            ),
            argument("hugging_face", "per_device_train_batch_size"),
            Edit("hugging_face", "{steps}", "gradient_accumulation_steps"),
        ],
        changes="batch",
        condition=conditions.SAMPLES_APART,
    ),
)
