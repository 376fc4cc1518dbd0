"""What a running sweep tells whoever watches it."""

import math
from typing import Protocol

from orchestrator.results.rows import TrialRow


class Progress(Protocol):
    def say(self, message: str) -> None: ...

    def expect(self, trials: int, at_most: bool = False, within_s: float = math.inf) -> None:
        """About this many trials are still to run, or at most, and the budget ends them `within_s`."""

    def finished(self, row: TrialRow) -> None: ...
