"""The remedies for time that goes to waiting for batches."""

from orchestrator.remedies import conditions
from orchestrator.remedies.remedy import Case, Facts, Remedy
from orchestrator.remedies.routes import argument, key, when
from orchestrator.spec.tuning import Edit

INPUT = ("input",)
MOST_LOADER_WORKERS = 16


def _loader_workers(facts: Facts, case: Case) -> list[int] | str:
    now = facts.get("num_workers", case.param("loader_workers"))
    if not isinstance(now, int):
        return [4]
    together = case.built("loader") if case.built("hugging_face") else []  # One argument sets all of its loaders.
    if facts.get("iterable") or any(each.facts.get("iterable") for each in together):
        return "each worker would read all of the IterableDataset, or its order would change" if now else [1]
    cores = next((built.facts.get("cores", 1) for built in case.built("setup")), 1)
    counts = (max(2, 2 * now), max(4, 4 * now), cores, now // 2 * (now > cores))
    return [count for count in dict.fromkeys(counts) if count not in (0, now) and 1 < count <= MOST_LOADER_WORKERS]


DATA_LOADING = (
    Remedy(
        "num_workers",
        INPUT,
        "Load batches ahead, {value} at a time for each worker.",
        "loader",
        _loader_workers,
        [
            key("params.loader_workers"),
            argument("hugging_face", "dataloader_num_workers"),
            argument("loader", "num_workers", 5),
        ],
        as_fix="loader_workers",
        condition=conditions.SAME_DATA,
    ),
    Remedy(
        "persistent_workers",
        ("loader_start", *INPUT),
        "Keep the loader's workers between epochs.",
        "loader",
        when(lambda facts, _: not facts.get("persistent_workers")),
        [argument("hugging_face", "dataloader_persistent_workers"), argument("loader", "persistent_workers")],
        needs="num_workers",
        condition=conditions.SAME_DATA_ONE_PASS,
    ),
    Remedy(
        "prefetch_factor",
        INPUT,
        "Have each loader worker keep {value} batches ready, to ride out slow ones.",
        "loader",
        when(lambda facts, _: facts and (facts["prefetch_factor"] or 2) < 8, 8),
        [argument("hugging_face", "dataloader_prefetch_factor"), argument("loader", "prefetch_factor")],
        needs="num_workers",
        long_shot=True,
        condition=conditions.SAME_DATA,
    ),
    Remedy(
        "pin_memory",
        INPUT,
        "Load batches into pinned memory, from which the GPU copies faster.",
        "loader",
        when(lambda facts, case: case.gpu and not facts.get("pin_memory")),
        [argument("hugging_face", "dataloader_pin_memory"), argument("loader", "pin_memory", 7)],
        long_shot=True,
        condition=conditions.SAME_DATA,
    ),
    Remedy(
        "prefetch",
        INPUT,
        "Have tf.data prepare the next batches during the step.",
        values=when(
            lambda _, case: any(
                each.facts.get("unprefetched", True) for each in case.built("fit") + case.built("keras_job")
            )
        ),
        routes=[
            Edit(kind, "{old}.prefetch(tf.data.AUTOTUNE)", keyword, position, "import tensorflow as tf")
            for kind, keyword, position in (("fit", "x", 0), ("keras_job", "data", 1))
        ],
        condition=conditions.SAME_PIPELINE,
    ),
)
