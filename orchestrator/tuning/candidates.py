"""What the search moves through: the settings that can vary, and candidates, which give values to some of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Candidate = Mapping[str, Any]
"""The values that differ from the job's own, by the name of their dimension. The empty candidate is the job itself."""

Key = tuple[int, ...]
"""A candidate in hashable form: for each dimension the position of its value, or `UNSET`."""

UNSET = -1
SUSPECT = 0.08
"""A cost above this share of the run makes its remedies suspects, which are tried first and all together."""


@dataclass(frozen=True)
class Dimension:
    """One setting that the search may change: a remedy, or a key for which the sweep lists several values."""

    name: str
    values: Sequence[Any]
    """The likeliest first."""
    weight: float = 0
    """The share of the run that goes to the cause which it is a remedy for."""
    needs: str | None = None
    """Another dimension, without which this one does nothing."""
    proved: bool = True
    """Whether it is proved to leave training as it was. If not, it can only be suggested."""

    @property
    def is_suspect(self) -> bool:
        return self.weight >= SUSPECT


class Choice(NamedTuple):
    """One value of one dimension. Values need not be hashable, so it is given by its position."""

    name: str
    position: int


class Dimensions:
    """The dimensions of one search, the weightiest first, and the operations on candidates that depend on them."""

    def __init__(self, dimensions: Iterable[Dimension]) -> None:
        by_weight = sorted(dimensions, key=lambda dimension: -dimension.weight)
        self._by_name = {dimension.name: dimension for dimension in by_weight}

    def __iter__(self) -> Iterator[Dimension]:
        return iter(self._by_name.values())

    def __getitem__(self, name: str) -> Dimension:
        return self._by_name[name]

    def choices(self) -> Iterator[Choice]:
        for dimension in self:
            for position in range(len(dimension.values)):
                yield Choice(dimension.name, position)

    def value(self, choice: Choice) -> Any:
        return self[choice.name].values[choice.position]

    def choice(self, name: str, candidate: Candidate) -> Choice:
        """Return the choice that a candidate has made for one dimension."""
        return Choice(name, self[name].values.index(candidate[name]))

    def key(self, candidate: Candidate) -> Key:
        """Return a candidate in hashable form: each dimension's value as its index, or `UNSET`."""
        return tuple(self.choice(name, candidate).position if name in candidate else UNSET for name in self._by_name)

    def pruned(self, candidate: Candidate) -> Candidate:
        """Return the candidate, in the dimensions' order, without any change whose `needs` it does not include."""
        kept = {}
        for dimension in self:
            need_is_met = dimension.needs is None or dimension.needs in candidate
            if dimension.name in candidate and need_is_met:
                kept[dimension.name] = candidate[dimension.name]
        return kept

    def without(self, candidate: Candidate, name: str) -> Candidate:
        """Return the candidate without one change, and without the changes that needed that one."""
        return self.pruned({other: value for other, value in candidate.items() if other != name})
