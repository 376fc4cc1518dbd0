"""The flags that several commands share, but for those that describe a sweep, which `sweep_options` has."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.api.results import Results
    from orchestrator.api.traces import TraceResults

Source = Annotated[
    list[str],
    typer.Argument(
        metavar="SOURCE...",
        help="A results folder or URI; records; a table, a log, or a file or folder for each run; - for stdin. "
        "`analyze` also takes a PyTorch profiler's trace, or a folder with one for each rank.",
    ),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Tell every curve in full, with its evidence.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else, on standard output.")]
Report = Annotated[
    str | None, typer.Option("--report", metavar="FILE.html", help="Also write a self-contained page with charts.")
]
MinEfficiency = Annotated[
    float, typer.Option("--min-efficiency", help="Recommend no worker count whose efficiency is below this.")
]

Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="The Ray cluster. The default is RAY_ADDRESS, else one that `ray start` left here, else a private one.",
    ),
]
NoRay = Annotated[bool, typer.Option("--no-ray", help="Keep the trials on this machine, and start no Ray.")]
JobsAddress = Annotated[
    str,
    typer.Option(
        "--address",
        metavar="URL",
        envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"],
        help="The cluster's Jobs address, as in http://HEAD:8265.",
    ),
]

BatchIs = Annotated[
    Literal["per-worker", "global"] | None,
    typer.Option("--batch-is", help="What a table's batch column holds: each worker's batch, or all together."),
]
EpochIs = Annotated[
    Literal["dataset", "steps"] | None,
    typer.Option("--epoch-is", help="What a table's epoch is: a full pass over the data, or a fixed number of steps."),
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="NAME=ROLE", help="What a table's column holds, as in cards=workers. Repeatable."),
]

Samples = Annotated[
    float | None,
    typer.Option("--samples", metavar="N", help="The job's size, all epochs together (as in 5e7): gives its time."),
]
PricePerHour = Annotated[
    str | None,
    typer.Option(
        "--price-per-hour",
        metavar="PRICE",
        help="The price of one worker for an hour: gives the cost. By simulated GPU: H100=2.5,L40S=0.9.",
    ),
]
Deadline = Annotated[
    str | None,
    typer.Option("--deadline", metavar="TIME", help="Find the cheapest configuration that ends in time, as in 8h."),
]
MaxGlobalBatch = Annotated[
    int | None,
    typer.Option("--max-global-batch", metavar="N", help="Advise no global batch larger than this."),
]


@dataclass(frozen=True)
class TableFlags:
    """The flags that say how to read a table of timings."""

    batch_is: BatchIs = None
    epoch_is: EpochIs = None
    column: Columns = None

    def column_roles(self) -> dict[str, str]:
        """Return the role that `--column` gives to each column that it names."""
        roles = {}
        for text in self.column or []:
            name, _, role = text.rpartition("=")
            if not name.strip() or not role.strip():
                raise InputError(f"--column {text}: expected NAME=ROLE, as in --column cards=workers.")
            roles[name.strip()] = role.strip()
        return roles

    def load(self, source: str | list[str]) -> "Results | TraceResults":
        """Open a results folder or a trace, or read timings as these flags say."""
        from orchestrator.api.results import load

        return load(source, batch_is=self.batch_is, epoch_is=self.epoch_is, columns=self.column_roles())


def check_min_efficiency(value: float) -> None:
    if not 0 <= value <= 1:
        raise InputError(f"--min-efficiency {value:g}: expected a fraction from 0 to 1, as in 0.7.")


def check_report(path: str | None) -> None:
    """Refuse any name but a page's, since a slip such as `--report timings.csv` would overwrite that file."""
    if path is not None and not path.lower().endswith((".html", ".htm")):
        raise InputError(f"--report {path}: expected the name of a page, as in --report report.html.")
