"""Notes each `DataLoader` that a job builds and reads, and at the survey's end has it proved safe to change."""

import contextlib
import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset

from orchestrator.patching import around
from orchestrator.profiling import stacks
from orchestrator.spec.tuning import Built, Finding
from orchestrator.tuning.rank.builds import Builds, frames
from orchestrator.tuning.rank.proofs import attempt, loaders
from orchestrator.tuning.rank.proofs.program import Program, Running, running

MOST_KEPT = 8  # loaders of one line, for a script that builds a new one in every epoch


class Loaders:
    def __init__(self, builds: Builds) -> None:
        self._builds = builds
        self._by_data: dict[int, Built] = {}
        self._by_loader: weakref.WeakKeyDictionary[Any, Built] = weakref.WeakKeyDictionary()
        self._made: dict[int, list[Any]] = defaultdict(list)
        self._sites: dict[int, list[Running]] = {}
        self._readings: dict[int, list[loaders.Reading]] = defaultdict(list)
        self._trained = False
        builds.watch("loader", DataLoader, then=self._loader_made, same_as=self._rebuilt)
        around(DataLoader, "__iter__", self._read)
        if builds.tuning.survey:
            register_optimizer_step_pre_hook(self._step)
            builds.proofs.append(self._prove)

    def _rebuilt(self, arguments: dict[str, Any]) -> Built | None:
        """Trainers build the user's loader again, around the same data."""
        by_library = not frames() or _nearest_outsider() is not frames()[0]
        return self._by_data.get(id(arguments.get("dataset"))) if by_library else None

    def _loader_made(self, built: Built, loader: Any, _: Any) -> None:
        self._by_loader[loader] = self._by_data[id(loader.dataset)] = built
        built.facts["iterable"] = built.facts.get("iterable") or isinstance(loader.dataset, IterableDataset)
        built.facts.setdefault("unread", True)
        if self._builds.tuning.survey and len(self._made[built.number]) < MOST_KEPT:
            self._made[built.number].append(loader)
            self._sites.setdefault(built.number, running(frames()[:1]))

    def _read(self, original: Any, loader: Any) -> Any:
        if built := self._by_loader.get(loader):
            built.facts["unread"] = False
            readings = self._readings[built.number]
            if (
                self._builds.tuning.survey
                and len(readings) < MOST_KEPT
                and all(e.loader is not loader for e in readings)
            ):
                readings.append(reading := loaders.Reading(loader, running(frames())))
                if not self._trained:  # Later, the walk would be taken for a pause of the job's own.
                    with contextlib.suppress(Exception):  # The proof will meet the same error, and say so.
                        reading.before = loaders.fetching_reach(self._builds.program(), loader)
            if not self._trained:
                for other in self._builds.survey.of("loader"):
                    other.facts["trains"] = other is built
        return original(loader)

    def _step(self, *_: Any) -> None:
        self._trained = True

    def _prove(self, program: Program) -> None:
        for built in self._builds.survey.of("loader"):
            if self._readings[built.number]:
                built.findings["data"] = attempt(self._workers_differ(program, built))
                built.findings["one_pass"] = attempt(self._passes_overlap(program, built))

    def _workers_differ(self, program: Program, built: Built) -> Iterator[str | Finding]:
        """One line can build several loaders, and a patch changes those that were not yet read too."""
        readings = self._readings[built.number]
        read = {id(each.loader.dataset) for each in readings}
        unread = [each for each in self._made[built.number] if id(each.dataset) not in read]
        for reading in (*readings, *(loaders.Reading(each, readings[0].stack) for each in unread)):
            yield from loaders.workers_differ(program, reading)
        for site in self._sites[built.number]:
            yield from loaders.built_again(program, readings[0].stack, site)

    def _passes_overlap(self, program: Program, built: Built) -> Iterator[str]:
        for reading in self._readings[built.number]:
            yield from loaders.passes_overlap(program, reading)


def _nearest_outsider() -> Any:
    outward = stacks.outward(inspect.currentframe())
    return next(frame for frame in outward if not frame.f_globals.get("__name__", "").startswith("orchestrator."))
