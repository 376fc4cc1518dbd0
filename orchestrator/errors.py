"""Errors whose message is the whole answer: the place, the cause and the way out."""


class OrchestratorError(Exception):
    """The work could not be done. The command line prints the message, with no traceback, and exits with 1."""

    exit_status = 1


class InputError(OrchestratorError, ValueError):
    """The user's file, flag or address is wrong. The command line exits with 2."""

    exit_status = 2


class Unsupported(OrchestratorError):
    """This combination of job, backend and settings cannot work. Its trial becomes a `skipped` row."""


def cannot_simulate(what: str) -> Unsupported:
    """Return the error that says that `what`, such as a branch on the loss, cannot run on a simulated GPU."""
    return Unsupported(f"{what} cannot be simulated: rehearse on a real GPU, without --gpu-type.")


def cannot_rehearse(what: str) -> Unsupported:
    """Return the error that says that `what`, such as a pipeline, cannot be rehearsed."""
    return Unsupported(f"{what} cannot be rehearsed on one rank: measure a few counts with `run`, and use `predict`.")
