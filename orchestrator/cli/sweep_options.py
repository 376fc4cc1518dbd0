"""How `run` and `submit` are told what to sweep."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from orchestrator.errors import InputError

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
JobsAddress = Annotated[
    str,
    typer.Option(
        "--address",
        metavar="URL",
        envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"],
        help="The cluster's Jobs address, as in http://HEAD:8265.",
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the points, their memory and the time; measure nothing.")]
Trace = Annotated[bool, typer.Option("--trace", help="Store traces of the worst point and its baseline, for Perfetto.")]
RetryFailed = Annotated[bool, typer.Option("--retry-failed", help="Measure again the trials that failed.")]


class SweepCommand(TyperCommand):
    """Tells a script's flag, given without `--`, from a mistyped one of ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = [word.partition("=")[0] for word in args]
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class for an unknown option.
            flag = getattr(error, "option_name", None)
            before = given[: given.index(flag)] if flag in given else []
            if script := next((word for word in before if word.endswith(".py")), None):
                raise InputError(
                    f"{flag} is no flag of `{self.name}`. If it is the script's, put -- before the script: "
                    f"orchestrator {self.name} [OPTIONS] -- {script} {flag} ..."
                ) from None
            raise


def overrides_from(settings: Sequence[str] | None = None, **flags: str | None) -> list[str]:
    """The shorthand flags, by their keys, and then `--set`, as KEY=VALUE."""
    if flags.get("workers") and flags.get("gpus"):
        raise InputError("Both --workers and --gpus are given. Keep one: --gpus is --workers on GPUs.")
    return [*(f"{key}={value}" for key, value in flags.items() if value is not None), *(settings or ())]


def sweep_file_in(arguments: Sequence[str] | None) -> str | None:
    """The sweep file, or None where the arguments are a script's command line."""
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
    return None if len(arguments) > 1 or first.endswith((".py", ".sh")) else first


def sweep_given(context: typer.Context, remote: bool = False) -> "Sweep":
    """From a command's arguments, its `--set`, and each flag that is named after a key."""
    from orchestrator.sweep.model import KEYS

    flags = {name: str(value) for name, value in context.params.items() if name in KEYS and value not in (None, False)}
    return sweep_from(context.params["arguments"], context.params["settings"], remote=remote, **flags)


def sweep_from(
    arguments: Sequence[str] | None, settings: Sequence[str] | None = None, *, remote: bool = False, **flags: str | None
) -> "Sweep":
    """`flags` are the shorthands, by their keys: `sweep_from(arguments, settings, workers=workers, gpus=gpus, ...)`."""
    from orchestrator.sweep.reading import read_sweep

    overrides = overrides_from(settings, **flags)
    if file := sweep_file_in(arguments):
        return read_sweep(file, overrides, remote=remote)
    if arguments:
        return read_sweep({}, [f"script={shlex.join(arguments)}", *overrides], remote=remote)
    if not any(override.startswith(("workload=", "script=")) for override in overrides):
        raise InputError("Give a sweep file, or a script after --. `orchestrator init` writes a sweep to start from.")
    return read_sweep({}, overrides, remote=remote)
