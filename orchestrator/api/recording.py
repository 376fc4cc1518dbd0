"""Records training that runs in this process, such as a notebook's."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator import shield
from orchestrator.recording import launching


@contextlib.contextmanager
def record(output: str | os.PathLike[str] | None = None, *, traces: bool = True) -> Iterator[Path]:
    """Record the training inside the block, and that of any Python that it starts. Yield the folder, for `load`.

    As with `orchestrator record`, training is left as it is, and an error of ours ends only the recording.
    """
    from orchestrator.recording import rank

    output = output or launching.default_output()
    if launching.ORDER in os.environ or rank.is_observed_otherwise():
        launching.say("this process is being recorded or measured already, so `record()` leaves it at that.")
        yield Path(output)
        return
    folder = launching.prepare(output)
    if folder is None:
        yield Path(output)
        return
    settings = launching.variables(folder, traces, os.environ)
    before = {name: os.environ.get(name) for name in settings}
    failed = True
    try:
        os.environ.update(settings)
        try:
            rank.begin_here(folder, traces)
        except Exception as error:
            shield.fail(error)
        yield folder
        failed = False
    finally:
        rank.end_here(failed)
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
