"""How `run`, `tune`, `rehearse` and `submit` are told what to measure: their shared flags, and the sweep they give."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from orchestrator.cli import options
from orchestrator.errors import InputError
from orchestrator.spec.launch import BATCH_SUFFIXES

if TYPE_CHECKING:
    from orchestrator.sweep.model import Sweep

Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="SWEEP.yaml | -- LAUNCH LINE...", help="A sweep file, or the line that you train with."),
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set any key: repeats=3, params.depth=2,4. May be repeated."),
]
Workers = Annotated[str | None, typer.Option("--workers", metavar="N,N", help="Worker counts, or auto.")]
Gpus = Annotated[str | None, typer.Option("--gpus", metavar="N,N", help="Worker counts, on GPUs.")]
Nodes = Annotated[str | None, typer.Option("--nodes", metavar="N,N", help="Node counts to spread the workers over.")]
BatchPerWorker = Annotated[
    str | None, typer.Option("--batch-per-worker", metavar="N,N", help="Each worker's batch (weak scaling).")
]
GlobalBatch = Annotated[
    str | None, typer.Option("--global-batch", metavar="N,N", help="The batch of all workers (strong scaling).")
]
ModelSize = Annotated[
    str | None, typer.Option("--model-size", metavar="N,N", help="Model sizes, as the job means them.")
]
Backend = Annotated[str | None, typer.Option("--backend", metavar="NAME,NAME", help="Backends, such as torch-ddp.")]
TensorParallel = Annotated[
    str | None, typer.Option("--tensor-parallel", metavar="N,N", help="Workers over which each layer is split.")
]
Output = Annotated[
    str | None,
    typer.Option("--output", metavar="DIR", help="The results folder or URI. An existing one is resumed."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the points, their memory and the time; measure nothing.")]
Trace = Annotated[bool, typer.Option("--trace", help="Store traces of the worst point and its baseline, for Perfetto.")]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Measure again the trials that failed.")]


@dataclass(frozen=True)
class SweepFlags:
    """The flags of every command that measures. One that is named after a key of the sweep file sets that key."""

    arguments: Arguments = None
    output: Output = None
    settings: Set = None
    workers: Workers = None
    gpus: Gpus = None
    nodes: Nodes = None
    batch_per_worker: BatchPerWorker = None
    global_batch: GlobalBatch = None
    model_size: ModelSize = None
    backend: Backend = None
    tensor_parallel: TensorParallel = None
    retry_failed: RetryFailed = False
    as_json: options.Json = False

    def sweep(self, remote: bool = False) -> "Sweep":
        """Return the sweep with the flags applied. With `remote`, it may name files that only a cluster has."""
        from orchestrator.sweep.reading import read_sweep

        overrides = self._overrides()
        sweep_file = sweep_file_in(self.arguments)
        if sweep_file:
            return read_sweep(sweep_file, overrides, remote=remote)
        if self.arguments:
            overrides.insert(0, f"script={shlex.join(self.arguments)}")
        if not any(override.startswith(("workload=", "script=")) for override in overrides):
            raise InputError(
                "Give a sweep file, or a script after --. `orchestrator init` writes a sweep to start from."
            )
        return read_sweep({}, overrides, remote=remote)

    def _overrides(self) -> list[str]:
        """Return the KEY=VALUE overrides: first the flags named after sweep keys, then each `--set`, which wins."""
        from orchestrator.sweep.model import KEYS

        if self.workers and self.gpus:
            raise InputError("Both --workers and --gpus are given. Keep one: --gpus is --workers on GPUs.")
        overrides = []
        for name, value in vars(self).items():
            if name in KEYS and value not in (None, False):
                overrides.append(f"{name}={value}")
        return [*overrides, *(self.settings or ())]


@dataclass(frozen=True)
class RunFlags(SweepFlags):
    """The flags of the commands that measure a whole sweep and give its verdict: `run`, `rehearse` and `submit`."""

    trace: Trace = False
    dry_run: DryRun = False
    verbose: options.Verbose = False


class SweepCommand(TyperCommand):
    """A command that advises `--` when an unknown flag follows a `.py` file, since it may be the script's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = [word.partition("=")[0] for word in args]
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class for an unknown option.
            flag = getattr(error, "option_name", None)
            before_flag = given[: given.index(flag)] if flag in given else []
            script = next((word for word in before_flag if word.endswith(".py")), None)
            if script:
                raise InputError(
                    f"{flag} is no flag of `{self.name}`. If it is the script's, put -- before the script: "
                    f"orchestrator {self.name} [OPTIONS] -- {script} {flag} ..."
                ) from None
            raise


def sweep_file_in(arguments: Sequence[str] | None) -> str | None:
    """Return the sweep file that the arguments name, or None if they are a script's launch line."""
    if not arguments:
        return None
    first = arguments[0]
    if first.lower().endswith((".yaml", ".yml", ".json")):
        if len(arguments) > 1:
            raise InputError(
                f"{first} is followed by {arguments[1]!r}. Give one sweep file, or a script after --. "
                "Values go together with commas, as in --workers 1,2,4."
            )
        return first
    is_launch_line = len(arguments) > 1 or first.endswith((".py", ".sh", ".ipynb", *BATCH_SUFFIXES))
    return None if is_launch_line else first
