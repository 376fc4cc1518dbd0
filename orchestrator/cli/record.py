"""`orchestrator record`: run a launch line as it is, and keep what `analyze` needs."""

from typing import Annotated

import typer

Line = Annotated[list[str] | None, typer.Argument(metavar="LAUNCH LINE...", help="The line that you train with.")]
Output = Annotated[
    str | None,
    typer.Option("--output", metavar="DIR", help="The record's folder. A restart of the job goes on in the same one."),
]
NoTraces = Annotated[bool, typer.Option("--no-traces", help="On GPUs, never start PyTorch's profiler.")]


def record(line: Line = None, output: Output = None, no_traces: NoTraces = False) -> None:
    """Record your real run, for `analyze`.

    Put it in front of torchrun, or have it be each task of srun or each pod's command. Nothing is guarded or cut
    short: the files, signals, output and exit status are the job's own.
    """
    from orchestrator.recording import launching

    launching.become(line or [], output or launching.default_output(), traces=not no_traces)
