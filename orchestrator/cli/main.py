"""The `orchestrator` command. A command imports what it needs when it runs, so that `--help` is quick."""

import gc
import signal
import sys

import typer

from orchestrator.cli.analyze import analyze
from orchestrator.cli.compare import compare
from orchestrator.cli.doctor import doctor
from orchestrator.cli.fetch import fetch
from orchestrator.cli.flag_groups import with_flag_groups
from orchestrator.cli.init import init
from orchestrator.cli.predict import predict
from orchestrator.cli.record import record
from orchestrator.cli.rehearse import rehearse
from orchestrator.cli.run import run
from orchestrator.cli.submit import submit
from orchestrator.cli.sweep_options import SweepCommand
from orchestrator.cli.tune import tune
from orchestrator.errors import OrchestratorError

app = typer.Typer(
    help="Measure where your training job's scaling breaks even, why, and what to change.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, tune, rehearse, analyze, predict, compare, submit, fetch, doctor, init):
    takes_a_sweep = command in (run, tune, rehearse, submit)
    app.command(cls=SweepCommand if takes_a_sweep else None)(with_flag_groups(command))
app.command(context_settings={"allow_interspersed_args": False})(record)  # The line's own flags need no `--`.


def main() -> None:
    gc.set_threshold(100_000)  # Imports make millions of objects and little garbage.
    if sys.argv[1:2] != ["record"]:  # A recorded job inherits its signals as they were.
        for sent in (signal.SIGINT, signal.SIGTERM):  # `ray job stop` and `kill` end a command as Ctrl-C does.
            signal.signal(sent, signal.default_int_handler)
    try:
        app(prog_name="orchestrator")
    except OrchestratorError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
