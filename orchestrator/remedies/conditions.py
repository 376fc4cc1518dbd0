"""The condition under which each remedy leaves the whole run's training as it was, and how a survey settles it."""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.spec.tuning import PROVED, UNPROVED, Built, Finding, Survey, worst

Check = Callable[[Survey, Built], Finding]
"""It is given one of the objects that the remedy is about."""


@dataclass(frozen=True)
class Condition:
    only_if: str
    """This completes the sentence "The change is right only if"."""
    check: Check = lambda survey, built: UNPROVED
    """By default it depends on steps that nobody saw."""


def _proofs(*names: str) -> Check:
    """Look up proofs about the object or about the whole job. One that was not made does not hold."""
    return lambda survey, built: worst((survey.findings | built.findings).get(name, UNPROVED) for name in names)


def _never_seen(fact: str, why: str) -> Check:
    return lambda _, built: Finding("failed", why) if built.facts.get(fact) else UNPROVED


def _own_precision(survey: Survey, built: Built) -> Finding:
    """A job's loop and Hugging Face's hand back float32. Lightning's steps see bfloat16, which NumPy refuses."""
    if survey.of("hugging_face") or built.facts.get("is_job"):
        return PROVED
    return _proofs("no_numpy")(survey, built) if survey.of("lightning") else UNPROVED


def _any_strides(survey: Survey, model: Built) -> Finding:
    """DDP lays out its buckets when it is built, and scrambles the gradients of weights that are reordered later."""
    if model.facts.get("wrapped"):
        return Finding("unproved", "the model is wrapped before the optimizer is built")
    return _proofs("any_strides")(survey, model)


def _no_batch_norm(survey: Survey, _: Built) -> Finding:
    models = survey.of("model") + survey.of("keras_job")
    if any(model.facts.get("batch_norm") for model in models):
        return Finding("unproved", "the model has batch normalisation")
    return PROVED if models else UNPROVED


_SAME_DATA = "fetching a sample changes no state, and the script changes nothing that fetching reads"

ALWAYS = Condition("", lambda survey, built: PROVED)
"""For what changes only how the same sums are carried out, or is this package's own loop."""
SYNCED_READS = Condition(
    "every use of the gradients follows a synced backward pass, also after an epoch's leftover micro-batches",
    _proofs("synced_reads"),
)
SAME_DATA = Condition(_SAME_DATA, _proofs("data"))
SAME_DATA_ONE_PASS = Condition(f"{_SAME_DATA}, nor reads the loader twice at once", _proofs("data", "one_pass"))
SAME_PIPELINE = Condition(_SAME_DATA, _proofs("pipeline"))
CONSTANT_BUFFERS = Condition(
    "the model's buffers are the same on every rank, after any checkpoint is loaded too, and never change",
    _never_seen("buffers_change", "the buffers change in training"),
)
_ALL_USED = _never_seen("unused", "some parameters got no gradient in a step")
ALL_PARAMETERS_USED = Condition("every parameter gets a gradient in every step of the run", _ALL_USED)
SAME_GRAPH = Condition("every step of the run uses the same parameters, in the same order", _ALL_USED)
NO_GRADIENT_HOOK = Condition("no communication hook depends on the buckets", _proofs("no_gradient_hook"))
GRADIENTS_UNTOUCHED = Condition("the script neither keeps nor detaches a gradient", _proofs("gradients_untouched"))
WEIGHTS_FIT = Condition("the gathered weights fit in memory beside the run's largest batch")
GARBAGE_FITS = Condition("the garbage that gathers between two collections fits in memory")
SET_UP_ONCE = Condition("nothing that set-up made has to be freed later", _proofs("set_up_once"))
THREADS_UNREAD = Condition("no result depends on the number of threads", _proofs("threads_unread"))
FUSABLE = Condition(
    "the optimizer is PyTorch's own, its gradients stay dense, and no older state is loaded beside a scaler",
    _proofs("fusable", "weights_fixed", "resumable_fused"),
)
STEPS_UNWATCHED = Condition(
    "no callback acts on single steps, and every given number of steps is a multiple of the value",
    _proofs("steps_unwatched"),
)
HALF_RANGE = Condition("the gradients stay within the range of float16 for the whole run")
TAKES_BFLOAT16 = Condition("all that reads the model's outputs takes bfloat16", _own_precision)
COMPILABLE = Condition(
    "the model gets no hook later, and is neither exported nor differentiated twice", _proofs("compilable")
)
ANY_STRIDES = Condition(
    "it is done before DDP or FSDP wraps the model, and no code needs a contiguous tensor, as view does", _any_strides
)
SAMPLES_APART = Condition("no layer mixes the samples of a batch", _no_batch_norm)
