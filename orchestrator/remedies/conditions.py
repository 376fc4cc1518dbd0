"""The condition under which a remedy leaves the whole run's training as it was, and how a survey settles it.

Each remedy's own condition stands beside that remedy. These are the pieces from which they are made.
"""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.spec.tuning import PROVED, UNPROVED, Built, Finding, Survey, worst

Check = Callable[[Survey, Built], Finding]
"""Returns whether a condition is proved, unproved or failed, for one object that the remedy would change."""


@dataclass(frozen=True)
class Condition:
    """What must be true of a job for a remedy to leave its training unchanged, and how to check that."""

    only_if: str
    """This completes the sentence "The change is right only if"."""
    check: Check = lambda survey, built: UNPROVED
    """By default the condition depends on steps that nobody saw, and so is never proved."""


ALWAYS = Condition("", lambda survey, built: PROVED)
"""The condition that always holds: for a remedy that only changes how sums are computed, or this package's loop."""


def proved_by(*names: str) -> Check:
    """Return a check that gives the worst finding of the survey's named proofs. A missing one is unproved."""

    def check(survey: Survey, built: Built) -> Finding:
        proofs = survey.findings | built.findings
        return worst(proofs.get(name, UNPROVED) for name in names)

    return check


def refuted_by(fact: str, why: str) -> Check:
    """Return a check that is failed, with the reason `why`, if the object has this fact, and else unproved."""

    def check(survey: Survey, built: Built) -> Finding:
        return Finding("failed", why) if built.facts.get(fact) else UNPROVED

    return check
