"""The sentences for what `tune` rejects, cannot vouch for, or advises."""

from orchestrator.analysis.labels import with_interval
from orchestrator.report.wording import Wording

_FAILURES = {"oom": "ran out of memory", "timeout": "hung", "skipped": "cannot run"}


def _trial_failed(status: str, error: str) -> str:
    return f"{_FAILURES.get(status, 'crashed')}: {error}"


def _changes_results(loss: float | None, own_loss: float | None) -> str:
    if loss is None or own_loss is None or loss == own_loss:
        return "changes the results of a seeded run"
    return f"changes the results of a seeded run: loss {loss:.6g} against {own_loss:.6g}"


REMARKS: dict[str, Wording] = {
    # Why a change that was tried is rejected.
    "slower": lambda gain, low, high: f"slower: {with_interval(gain, low, high)}",
    "no_gain": lambda gain, low, high: f"no gain: {with_interval(gain, low, high)}",
    "small_gain": lambda gain, low, high: f"too small a gain: {with_interval(gain, low, high)}",
    "trial_failed": _trial_failed,
    "failed_when_confirmed": "failed when it was confirmed: {failure}",
    "unconfirmed": "looked faster, but the budget ran out before that was confirmed",
    "changes_results": _changes_results,
    "loss_not_finite": "the loss is no longer finite",
    # Why a change was not tried.
    "out_of_budget": "not tried: the budget ran out",
    "not_allowed": "not tried: it needs --allow {kind}",
    "not_safe": "not safe: {obstacle}",
    # What a seeded run showed, or why it could not vouch for a change.
    "same_results": "a seeded run ends as the job's own does",
    "nothing_to_compare": "the seeded run gave neither a loss nor weights to compare",
    "nothing_finite": "the seeded run gave no finite loss or weights to compare",
    "own_run_failed": "the seeded run of the unchanged job failed: {error}",
    "own_loss_not_finite": "the job's own loss is not finite",
    "not_repeatable": "two seeded runs of the unchanged job differ too much to show a change",
    # The parts of a suggestion.
    "check_it_yourself": "a run of your own ends with the same weights as without it",
    "advice_with_need": "{advice} It needs {needs}, and its gain comes on top of that.",
}

WARNINGS: dict[str, Wording] = {
    "search_cut_short": "The budget ended the search. The same command with --output {folder} goes on.",
}
