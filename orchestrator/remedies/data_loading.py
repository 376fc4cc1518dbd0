"""The remedies for time that goes to waiting for batches."""

from orchestrator.remedies.case import Case
from orchestrator.remedies.conditions import Condition, proved_by
from orchestrator.remedies.remedy import Facts, Remedy
from orchestrator.remedies.routes import argument, key, when
from orchestrator.spec.tuning import Edit

MOST_LOADER_WORKERS = 16
_SAME_DATA = Condition(
    "fetching a sample changes no state, and the script changes nothing that fetching reads", proved_by("data")
)
_PREFETCHED = "{old}.prefetch(tf.data.AUTOTUNE)"


def _loader_workers(facts: Facts, case: Case) -> list[int] | str:
    """Return the values of `num_workers` to try on a loader, or a string that says why none is safe.

    They are twice and four times the present number, one for each core, and half if the workers outnumber the cores.
    """
    now = facts.get("num_workers", case.param("loader_workers"))
    if not isinstance(now, int):
        return [4]
    if _changes_an_iterable(facts, case):
        if now:
            return "each worker would read all of the IterableDataset, or its order would change"
        return [1]
    setups = case.built("setup")
    cores = setups[0].facts.get("cores", 1) if setups else 1
    counts = [max(2, 2 * now), max(4, 4 * now), cores]
    if now > cores:
        counts.append(now // 2)
    return [count for count in dict.fromkeys(counts) if count != now and 1 < count <= MOST_LOADER_WORKERS]


def _changes_an_iterable(facts: Facts, case: Case) -> bool:
    """Tell whether changing this loader's workers changes those of an `IterableDataset`."""
    if facts.get("iterable"):
        return True
    if case.built("hugging_face"):  # One argument sets all of its loaders.
        return any(loader.facts.get("iterable") for loader in case.built("loader"))
    return False


def _lacks_prefetch(_: Facts, case: Case) -> bool:
    fits = case.built("fit") + case.built("keras_job")
    return any(fit.facts.get("unprefetched", True) for fit in fits)


DATA_LOADING = (
    Remedy(
        "num_workers",
        causes=("input",),
        advice="Load batches ahead, {value} at a time for each worker.",
        about="loader",
        values=_loader_workers,
        routes=[
            key("params.loader_workers"),
            argument("hugging_face", "dataloader_num_workers"),
            argument("loader", "num_workers", position=5),
        ],
        condition=_SAME_DATA,
    ),
    Remedy(
        "persistent_workers",
        causes=("loader_start", "input"),
        advice="Keep the loader's workers between epochs.",
        about="loader",
        values=when(lambda facts, _: not facts.get("persistent_workers")),
        routes=[argument("hugging_face", "dataloader_persistent_workers"), argument("loader", "persistent_workers")],
        needs="num_workers",
        condition=Condition(f"{_SAME_DATA.only_if}, nor reads the loader twice at once", proved_by("data", "one_pass")),
    ),
    Remedy(
        "prefetch_factor",
        causes=("input",),
        advice="Have each loader worker keep {value} batches ready, to ride out slow ones.",
        about="loader",
        values=when(lambda facts, _: facts and (facts["prefetch_factor"] or 2) < 8, 8),
        routes=[argument("hugging_face", "dataloader_prefetch_factor"), argument("loader", "prefetch_factor")],
        needs="num_workers",
        long_shot=True,
        condition=_SAME_DATA,
    ),
    Remedy(
        "pin_memory",
        causes=("input",),
        advice="Load batches into pinned memory, from which the GPU copies faster.",
        about="loader",
        values=when(lambda facts, case: case.gpu and not facts.get("pin_memory")),
        routes=[argument("hugging_face", "dataloader_pin_memory"), argument("loader", "pin_memory", position=7)],
        long_shot=True,
        condition=_SAME_DATA,
    ),
    Remedy(
        "prefetch",
        causes=("input",),
        advice="Have tf.data prepare the next batches during the step.",
        values=when(_lacks_prefetch),
        routes=[
            Edit("fit", _PREFETCHED, "x", position=0, imports="import tensorflow as tf"),
            Edit("keras_job", _PREFETCHED, "data", position=1, imports="import tensorflow as tf"),
        ],
        condition=Condition(_SAME_DATA.only_if, proved_by("pipeline")),
    ),
)
