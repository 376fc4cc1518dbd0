"""The reasons to read a record's answer with care."""

from collections.abc import Iterator, Sequence

from orchestrator.recording.runs import Run
from orchestrator.spec.note import Note
from orchestrator.spec.record import RecordedRun

FEW_STEPS = 20
_MOST_WORDS = 12


def doubts(runs: Sequence[Run], records: Sequence[RecordedRun]) -> Iterator[Note]:
    if not runs:
        yield Note("record.no_steps")
    for run, record in zip(runs, records, strict=True):
        yield from _about_run(run, record.output)
    for job in dict.fromkeys(run.main.start.job for run in runs):
        arguments = [set(run.main.about["arguments"].split()) for run in runs if run.main.start.job == job]
        differing = sorted(set.union(*arguments) - set.intersection(*arguments))
        if differing:
            yield Note("record.other_arguments", job=job, words=" ".join(differing[:_MOST_WORDS]))


def _about_run(run: Run, output: str) -> Iterator[Note]:
    main = run.main
    if main.about.get("gpu") and main.about.get("simulated_gpu"):
        yield Note("trial.simulated", gpu_type=main.about["simulated_gpu"])
    if len(main.facts) < main.start.processes:
        yield Note("record.ranks_missing", output=output, present=len(main.facts), ranks=main.start.processes)
    stopped = [facts["stopped"] for joined in run.starts for facts in joined.facts.values() if "stopped" in facts]
    if stopped:
        yield Note("record.stopped", output=output, why=stopped[0])
    if not run.price.totals:
        return
    if run.steps < FEW_STEPS:
        yield Note("record.few_steps", output=output, steps=run.steps)
    if not run.price.totals["samples"]:
        yield Note("record.uncounted", output=output)
    elif any(facts.get("count_in_doubt") for facts in main.facts.values()):
        yield Note("record.count_in_doubt", output=output)
    if run.slowdowns and run.price.totals["whole_s"] < 10 * sum(slowdown.lost_s for slowdown in run.slowdowns):
        yield Note("record.holds_slowdown", output=output)
