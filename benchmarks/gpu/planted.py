"""Times that are planted on the device, in the loader and in a host sync, as trials and profiles recover them."""

from benchmarks import planted
from benchmarks.gpu.part import judged

STEP_S = 0.05
"""`python -m benchmarks.planted` tries shorter and longer steps, and takes minutes."""


def run(folder):
    figures = list(planted.figures([STEP_S]))
    wrong = [str(figure) for figure in figures if abs(figure.error) > planted.TOLERANCE]
    return judged({"times": [figure._asdict() | {"error": figure.error} for figure in figures]}, wrong)
