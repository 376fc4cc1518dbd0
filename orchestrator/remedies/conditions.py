"""The condition under which a remedy leaves the whole run's training as it was, and how a survey settles it.

Each remedy's own condition stands beside that remedy. These are the pieces from which they are made.
"""

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.spec.tuning import PROVED, UNPROVED, Built, Finding, Survey, worst

Check = Callable[[Survey, Built], Finding]
"""Settles a condition for one of the objects that the remedy is about."""


@dataclass(frozen=True)
class Condition:
    only_if: str
    """This completes the sentence "The change is right only if"."""
    check: Check = lambda survey, built: UNPROVED
    """By default the condition depends on steps that nobody saw, and so is never proved."""


ALWAYS = Condition("", lambda survey, built: PROVED)
"""For what changes only how the same sums are carried out, or is this package's own loop."""


def proved_by(*names: str) -> Check:
    """Return a check that holds if all of these proofs, about the object or about the whole job, were made and hold."""

    def check(survey: Survey, built: Built) -> Finding:
        proofs = survey.findings | built.findings
        return worst(proofs.get(name, UNPROVED) for name in names)

    return check


def refuted_by(fact: str, why: str) -> Check:
    """Return a check that fails if the survey saw this fact. Not having seen it proves nothing about later steps."""

    def check(survey: Survey, built: Built) -> Finding:
        return Finding("failed", why) if built.facts.get(fact) else UNPROVED

    return check
