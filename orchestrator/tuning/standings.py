"""Where each change stands, as the search and then the confirmation go on."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.spec.note import Note
from orchestrator.tuning.candidates import Candidate, Choice, Dimensions


@dataclass
class Standings:
    """The state of a search: the best candidate so far, and the changes that are promising or rejected."""

    dimensions: Dimensions
    best: Candidate = field(default_factory=dict)
    """The fastest candidate so far whose changes are all proved."""
    promising: dict[str, Any] = field(default_factory=dict)
    """The values that looked faster but are not proved, by name. They may become suggestions."""
    unchecked: dict[str, Note] = field(default_factory=dict)
    """By name, why a seeded run could not vouch for a change."""
    rejected: dict[Choice, Note] = field(default_factory=dict)
    """The latest reason against each value that was tried in vain."""
    finished: bool = False
    """Whether the search came to its own end, before the budget did."""

    def is_proved(self, name: str) -> bool:
        return self.dimensions[name].proved and name not in self.unchecked

    def base_for(self, name: str) -> Candidate:
        """Return the candidate on top of which a dimension is tried: the best, and what the dimension needs."""
        needs = self.dimensions[name].needs
        if not needs:
            return self.best
        needed_value = self.promising.get(needs, self.dimensions[needs].values[0])
        return {needs: needed_value, **self.best}

    def shrink_best(self, kept: Candidate, why: Note) -> None:
        """Replace the best candidate by `kept`, a subset of it, and reject the dropped changes for the reason `why`."""
        for name in self.best.keys() - kept.keys():
            self.rejected[self.dimensions.choice(name, self.best)] = why
        self.best = kept
