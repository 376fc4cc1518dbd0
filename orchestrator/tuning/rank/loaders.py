"""Notes each `DataLoader` that a job builds and reads, and at the survey's end has it proved safe to change."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import IterableDataset

from orchestrator.entry_points import START_EPOCH, Layer
from orchestrator.hooks import builders
from orchestrator.spec.tuning import Built, Finding
from orchestrator.trial.frames import users_frames
from orchestrator.tuning.rank.builds import Builds
from orchestrator.tuning.rank.proofs import attempt, loaders
from orchestrator.tuning.rank.proofs.program import Program, Running, running

MOST_KEPT = 8  # loaders of one line, for a script that builds a new one in every epoch


class LoaderSurvey:
    """Records the job's `DataLoader`s and where they are read, and proves whether their workers may change.

    Its dictionaries are keyed by `Built.number`.
    """

    def __init__(self, builds: Builds) -> None:
        self._builds = builds
        self._loaders: dict[int, list[Any]] = defaultdict(list)
        self._built_in: dict[int, list[Running]] = {}
        self._readings: dict[int, list[loaders.Reading]] = defaultdict(list)
        self._has_stepped = False
        builds.follow(builders.LOADER, then=self._loader_built)
        START_EPOCH.intercept(Layer.TUNING, self._start_epoch)
        register_optimizer_step_pre_hook(self._before_update)
        builds.proofs.append(self._prove)

    def _loader_built(self, built: Built, construction: builders.Construction) -> None:
        loader = construction.instance
        built.facts["iterable"] = built.facts.get("iterable") or isinstance(loader.dataset, IterableDataset)
        built.facts.setdefault("unread", True)
        if len(self._loaders[built.number]) < MOST_KEPT:
            self._loaders[built.number].append(loader)
            self._built_in.setdefault(built.number, running(users_frames()[:1]))

    def _start_epoch(self, proceed: Any, loader: Any) -> Any:
        """Start a pass over a loader, after recording that it is read and whether it is the training loader."""
        origin = builders.LOADER.origin_of(loader)
        if origin:
            built = self._builds.built(origin)
            built.facts["unread"] = False
            self._note_reading(built, loader)
            if not self._has_stepped:  # The last loader to start before the first update is the training loader.
                for other in self._builds.survey.of("loader"):
                    other.facts["trains"] = other is built
        return proceed(loader)

    def _note_reading(self, built: Built, loader: Any) -> None:
        """Record the stack at a loader's first pass and, before training begins, the state that fetching reads."""
        readings = self._readings[built.number]
        if len(readings) >= MOST_KEPT or any(reading.loader is loader for reading in readings):
            return
        reading = loaders.Reading(loader, running(users_frames()))
        readings.append(reading)
        if not self._has_stepped:  # Later, the walk would be taken for a pause of the job's own.
            with contextlib.suppress(Exception):  # The proof will meet the same error, and say so.
                reading.before = loaders.fetching_reach(self._builds.program(), loader)

    def _before_update(self, *_: Any) -> None:
        self._has_stepped = True

    def _prove(self, program: Program) -> None:
        for built in self._builds.survey.of("loader"):
            if self._readings[built.number]:
                built.findings["data"] = attempt(self._workers_differ(program, built))
                built.findings["one_pass"] = attempt(self._passes_overlap(program, built))

    def _workers_differ(self, program: Program, built: Built) -> Iterator[str | Finding]:
        """Yield why more workers could change the data. A patch also changes the line's loaders that were not read."""
        readings = self._readings[built.number]
        stack = readings[0].stack
        datasets_read = {id(reading.loader.dataset) for reading in readings}
        for reading in readings:
            yield from loaders.workers_differ(program, reading)
        for loader in self._loaders[built.number]:
            if id(loader.dataset) not in datasets_read:
                yield from loaders.workers_differ(program, loaders.Reading(loader, stack))
        for site in self._built_in[built.number]:
            yield from loaders.built_again(program, stack, site)

    def _passes_overlap(self, program: Program, built: Built) -> Iterator[str]:
        for reading in self._readings[built.number]:
            yield from loaders.passes_overlap(program, reading)
