"""Words what the importer assumed or left out in reading other people's timings."""

from orchestrator.importing.roles import quoted
from orchestrator.report.wording import Wording


def _role_contested(column: str, role: str, others: tuple[str, ...]) -> str:
    return f"Took '{column}' as {role}, not {quoted(others)}. --column NAME={role} changes that."


def _no_count(line_noun: str, line: int, rows: int, noun: str) -> str:
    return f"Left out {line_noun} {line}{_and_more(rows)}: no count of {noun}s."


def _no_timing(line_noun: str, line: int, rows: int) -> str:
    return f"{line_noun.title()} {line} has no timing{_and_more(rows)}."


def _and_more(rows: int) -> str:
    return f", and {rows - 1} more like it" if rows > 1 else ""


def _work_in_row(column: str, work: str) -> str:
    sentence = f"Took '{column}' to cover the {work} given in its row."
    if work == "samples":
        return f"{sentence} If not, add --epoch-is steps."
    return sentence


def _all_quoted(names: tuple[str, ...]) -> str:
    return ", ".join(f"'{name}'" for name in names)


WARNINGS: dict[str, Wording] = {
    # Opening the source
    "worksheet": lambda chosen, others: f"Read the worksheet '{chosen}', and not {_all_quoted(others)}.",
    "passed_over": "Passed over {error}",
    "not_of_trials": lambda columns: f"Left out {_all_quoted(columns)}: no part of a table of trials.",
    "flags_unused": "This is a sweep's own table of trials, so the flags for reading tables were not used.",
    # The columns
    "sections": "Headings part the table into sections, read as separate curves. --column section=ignore joins them.",
    "count_as_workers": "Took '{column}' as the count of workers.",
    "role_contested": _role_contested,
    "speedup_as_rate": "The table has no times or rates, so '{column}' is taken at its word.",
    "tells_curves_apart": "'{column}' tells curves apart. If it should not, add --column '{column}=ignore'.",
    "labels_as_remarks": lambda labels: (
        f"Took {quoted(labels)} as remarks. If they are different jobs, put them in a 'model' column."
    ),
    # The cells
    "no_count": _no_count,
    "no_timing": _no_timing,
    "other_timing": "Left out {place} and any like it, which time something other than '{column}' in training.",
    "unknown_status": "Rows whose '{column}' is '{cell}' are counted as successful.",
    "point_as_decimal": "Took the point in '{cell}' as a decimal point. If it parts thousands, remove it.",
    "rate_as_samples": "Took '{column}' as samples a second.",
    "rate_as_total_samples": (
        "Took '{column}' as samples a second, over all workers. If not, use --column '{column}=ROLE' "
        "with throughput-per-worker, steps-per-s or step-time."
    ),
    # The batch and the epoch
    "work_in_row": _work_in_row,
    "time_as_step": "Took '{column}' as the time of one step. If it covers the data, add --epoch-is dataset.",
    "same_samples": (
        "Took every row's '{column}' to cover the same samples. If it covers the same number of steps, "
        "add --epoch-is steps."
    ),
    "epoch_as_pass": "Took an epoch as a pass over the data. If it has a fixed number of steps, add --epoch-is steps.",
    "batch_flag_unused": (
        "--batch-is was not used: the table says which batch it gives. --column NAME=ROLE overrides that."
    ),
    "batch_evident": "Took the batch as {batch_is}: the table makes no sense otherwise. --batch-is overrides that.",
    "batch_as_per_worker": (
        "Took the batch as each worker's. If it is the global batch that is given, add --batch-is global."
    ),
    "batch_as_held": (
        "Took each worker's batch to be the same in every row. If it is the global batch that is held, "
        "add --batch-is global."
    ),
    "batches_disagree": "The global batch is not always the batch per worker times the workers. The global one counts.",
    "readings_agree": "Read as with {flag}. The other reading gives the same speed-ups.",
    # The curves
    "some_without_batch": "Some rows give no batch, so each row is compared only with those of its own batch.",
    "no_batch_held": "Neither batch is held as the workers grow, so the speed-ups include the change of batch.",
    "no_curve": "No two rows differ only in their workers. --column NAME=ignore stops a column from parting them.",
    "unlike_repeats": (
        "Rows alike in every setting count as repeats, yet at {workers:g} workers they differ by {spread:.1f}x. "
        "If they are different jobs, add a column that tells them apart."
    ),
    # Doubts about the speed-ups. Each `doubt` and `gap` is one of the clauses at the end of REMARKS.
    "doubt": "{doubt}.",
    "check_measure": "{doubt}. Check that '{column}' is what it is taken for.",
    "total_or_each": "{doubt}. Is '{column}' the total, or each GPU's? Add {flags[0]} or {flags[1]}.",
    "columns_differ": "{gap}, so they time different things. The figures are of '{column}'.",
    "columns_disagree": "The columns disagree. {gap}. Add {flags[0]} or {flags[1]}.",
}

REMARKS: dict[str, Wording] = {
    "read_as_log": "Read as lines of text, taking '{column}' from each.",
    "summary_rows": "Left out {line_noun} {line} and any like it: it sums up other rows.",
    "column_for_each_count": lambda columns: f"Read {quoted(columns)} as one column for each count.",
    "columns_as_repeats": lambda columns: f"Read {quoted(columns)} as repeats.",
    "columns_as_curves": lambda columns: f"Read {quoted(columns)} as separate curves.",
    "measures_used": lambda used, unused: f"Used {quoted(used)}, and not {quoted(unused)}.",
    "columns_ignored": lambda columns: (
        f"Left out {quoted(columns)}. --column NAME=setting makes a column tell curves apart."
    ),
    "not_a_setting": (
        "Left out '{column}', which changes from row to row like a note or a measurement. "
        "If it tells curves apart, add --column '{column}=setting'."
    ),
    "filled_down": "Blank cells of '{column}' take the value above them.",
    "respelt": "In '{column}', took '{cell}' to be '{spelling}'.",
    "by_nodes": "The table gives nodes and no GPUs, so scaling is by nodes.",
    "multiplied_up": "'{column}' is for each {per}, and was multiplied up.",
    "time_in_seconds": "Took '{column}' to be in seconds. Speed-ups don't depend on that.",
    "warm_up": "Left out {left_out} of {total} timings as warm-up: the slow ones at a run's start.",
    "shared_baseline": "The one-worker row is the baseline for each value of '{setting}'.",
    # Clauses of other notes
    "too_good": "Efficiency reaches {efficiency:.0%}, which is seldom real",
    "does_not_rise": "The rate does not rise with the workers",
    "exactly_the_same": "The rate is exactly the same on different counts",
    "gap": "On {workers:g} {noun}s, '{column}' gives {speedup:.2f}x and '{other}' {other_speedup:.2f}x",
}
