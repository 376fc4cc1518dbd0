"""`python -m orchestrator.simulated_gpu --gpu H100 --count 2 -- COMMAND` runs a command on simulated GPUs."""

import argparse
import os
import sys

from orchestrator.errors import OrchestratorError
from orchestrator.simulated_gpu.environment import variables
from orchestrator.simulated_gpu.gpus import GPUS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m orchestrator.simulated_gpu",
        usage="%(prog)s [--gpu TYPE] [--count N] -- COMMAND",
        description="Run a command on simulated GPUs. They keep time and memory, and compute only small tensors.",
    )
    parser.add_argument("--gpu", default="H100", metavar="TYPE", help=f"one of {', '.join(GPUS)} (default: H100)")
    parser.add_argument("--count", type=int, default=1, metavar="N", help="how many the machine has (default: 1)")
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="the program and its arguments")
    asked = parser.parse_args()

    try:
        env = os.environ | variables(asked.gpu, asked.count)
    except OrchestratorError as error:
        parser.exit(error.exit_status, f"{error}\n")
    env.pop("CUDA_VISIBLE_DEVICES", None)  # It chose among the real GPUs.
    try:
        os.execvpe(asked.command[0], asked.command, env)
    except OSError as error:
        print(f"Cannot run {asked.command[0]}: {error.strerror}.", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()
