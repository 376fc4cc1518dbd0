"""The registry of causes: everything that a training run can spend or lose time on.

A cause has one name, which remedies, tuning, the analysis and the JSON all use. The stored tables spell a few of them
otherwise, and those spellings are mapped here. Its words are in `report/wording/causes.py`.

Ranks import this module, so it must stay free of heavy imports.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    """One thing that training spends or loses time on, with the names that the stored tables use for it."""

    name: str
    site_kinds: tuple[str, ...] = ()
    """The values of a site's `kind` that belong to this cause, in `sites.parquet` and in the JSON."""
    part: str | None = None
    """For work that recurs between steps: its key in a whole run's `share`. It is stored in the column `<part>_s`."""
    packages: tuple[str, ...] = ()
    """The stack sampler files the time spent inside these packages under this cause. It needs no column."""


_ALL = (
    # Within a step. The diagnostic windows tell these apart.
    Cause("compute", site_kinds=("compute",)),
    Cause("input", site_kinds=("input", "dispatch")),
    Cause("communication", site_kinds=("sync", "backward", "no_sync")),
    Cause("contention", site_kinds=("threads",)),
    Cause("straggler", site_kinds=("uneven_batches",)),
    Cause("small_batch"),
    Cause("fewer_threads"),
    Cause("unexplained"),
    # The windows cannot place it, and the profile can.
    Cause("growing_work", site_kinds=("growing_work",)),
    # Within a step on a GPU. A trace tells these apart.
    Cause("host_sync", site_kinds=("host_sync",)),
    Cause("launch", site_kinds=("launch",)),
    Cause("copy", site_kinds=("copy",)),
    # Between steps. The profile times these.
    Cause("validation", site_kinds=("validation",), part="validation"),
    Cause("checkpoint", site_kinds=("checkpoint",), part="checkpoint"),
    Cause("loader_start", site_kinds=("loader_start",), part="loader_start"),
    Cause("pause", site_kinds=("pause",), part="other"),
    # The ranks train on the same samples.
    Cause("repeated_data", site_kinds=("repeated_data",)),
    # Python's garbage collector, which only the survey of `tune` times.
    Cause("gc"),
)

CAUSES: dict[str, Cause] = {cause.name: cause for cause in _ALL}
"""Every cause by name, in the order in which tables and charts list them."""

RECURRING: tuple[Cause, ...] = tuple(cause for cause in _ALL if cause.part)
"""The work between steps that `whole_run.parquet` has a column for."""

SAMPLED: tuple[Cause, ...] = tuple(cause for cause in _ALL if cause.packages)
"""The causes that only the stack sampler finds. Their sites are stored under the cause's own name."""

_BY_SITE_KIND = {kind: cause for cause in _ALL for kind in cause.site_kinds} | {cause.name: cause for cause in SAMPLED}


def cause_of_site(kind: str) -> Cause | None:
    """Return the cause that a site's `kind` belongs to. Stored rows that hold no time have none."""
    return _BY_SITE_KIND.get(kind)


def cause_of_file(file: str) -> Cause | None:
    """Return the cause that claims the time spent in a file of Python code, by the package that the file is in."""
    for cause in SAMPLED:
        if any(f"/{package}/" in file for package in cause.packages):
            return cause
    return None
