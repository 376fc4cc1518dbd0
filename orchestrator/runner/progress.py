"""What a running sweep tells whoever watches it."""

from typing import Protocol

from orchestrator.results.rows import TrialRow


class Progress(Protocol):
    def say(self, message: str) -> None: ...

    def expect(self, trials: int, at_most: bool = False) -> None:
        """About this many trials are still to run, or at most."""

    def finished(self, row: TrialRow) -> None: ...
