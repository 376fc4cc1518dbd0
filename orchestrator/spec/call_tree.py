"""The call tree of a step, kept as its stacks: each path from the root, with the time that was spent at its end."""

from typing import NamedTuple

PHASES = ("data", "forward", "backward", "sync", "optimizer", "generation", "other")
FRAMEWORKS = ("torch", "tensorflow", "keras", "tf_keras", "numpy", "optree", "wrapt", "tqdm")
"""The packages whose lines are never blamed, since the line that calls them says more."""


class Frame(NamedTuple):
    """A function on a stack, and the line that it was running."""

    function: str
    """Its qualified name, such as `Trainer.training_step`."""
    file: str
    """The user's files are named as in sites, and a library's by the module's path: `torch/optim/adam.py`."""
    line: int
    library: bool


class Stack(NamedTuple):
    """One path of the call tree. A point's stacks add up to its step."""

    frames: tuple[Frame, ...]
    """The outermost first, without this tool's own."""
    phase: str
    """One of `PHASES`."""
    time_s: float
    """A step."""
