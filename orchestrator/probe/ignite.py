"""Ignite keeps its counters to itself, so `Events.EPOCH_COMPLETED(every=3)` is followed as `epoch % 3 == 0` is."""

from typing import Any

from orchestrator.patching import around_when_imported, on_import
from orchestrator.profiling.branches import Branches
from orchestrator.profiling.counters import Mark
from orchestrator.profiling.journal import Journal
from orchestrator.trial.frames import users_frames


def profile(journal: Journal) -> None:
    """Have the journal's branches decide when a handler with `every` runs, and hold validation to its `len`."""

    def imported(_: Any) -> None:
        journal.keeps_to_len = True  # An engine would start its loader again until it had that many batches.

    def filtered(original: Any, event: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(event, *args, **kwargs)
        callers = users_frames()
        if journal.branches and callers and not args and kwargs.keys() == {"every"} and kwargs["every"] > 1:
            test = f"Events.{event.name}(every={kwargs['every']})"
            counts = "epochs" if "EPOCH" in event.name else "steps"
            # The library may add several handlers for one line of the user's, so the period tells them apart.
            mark = Mark(callers[0].f_code.co_filename, callers[0].f_lineno, kwargs["every"], "counter", test, counts)
            result.filter = _filter(journal.branches, mark, kwargs["every"])
        return result

    on_import("ignite.engine.engine", imported)
    around_when_imported("ignite.engine.events:CallableEventWithFilter.__call__", filtered)


def _filter(branches: Branches, mark: Mark, every: int) -> Any:
    def is_due(engine: Any, event: int) -> bool:
        last_epoch = engine.state.max_epochs if mark.counts == "epochs" else None
        return branches.due(mark, event, every, 0, left=last_epoch and last_epoch + 1 - event)

    return is_due
