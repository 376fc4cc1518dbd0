import sys
import weakref

import numpy as np
import pytest

from orchestrator.profiling import census as module
from orchestrator.profiling.census import Census

pytestmark = pytest.mark.skipif(bool(sys.gettrace()), reason="A census gives way to a debugger or to coverage.")


class Arrays:
    def size(self, value):
        return value.size if type(value) is np.ndarray else 0

    def fingerprint(self, array):
        return str(array.sum())

    def compiles(self):
        return False


def counted(source):
    """Run a function's body under a census, and return its counts by line, from 1."""
    census = Census(Arrays())
    body = "".join(f"    {line}\n" for line in source)
    names = {"np": np, "census": census}
    exec(compile(f"def step(): census.start(); work(); census.stop()\ndef work():\n{body}", "/job.py", "exec"), names)
    names["step"]()
    assert sys.gettrace() is None
    return {count.place[1] - 2: count for count in census.counts() if count.place[0] == "/job.py"}


def operands(count):
    return {operand.name: (operand.size, operand.made_at[1] - 2) for operand in count.operands}


def test_each_tensor_that_a_line_reads_leads_to_the_line_that_made_it():
    counts = counted(
        [
            "def scores(rows, columns):",
            "    return np.outer(",
            "        rows,",
            "        columns)",
            "mine = np.ones(4)",
            "parts = [np.zeros(4), np.zeros(4)]",
            "census.gathering(), parts",
            "everyones = np.concatenate(parts)",
            "for _ in range(3):",
            "    scores(mine, everyones)",
        ]
    )
    assert operands(counts[2]) == {"rows": (4, 5), "columns": (8, 8)}
    assert operands(counts[8]) == {"parts": (8, 7)}
    assert [line for line, count in counts.items() if count.gathers] == [7]
    assert (counts[10].runs, counts[2].caller) == (3, ("/job.py", 12))
    assert counts[2].fingerprint


def test_the_loop_that_was_followed_keeps_no_tensor_alive_and_loses_no_variable():
    census = Census(Arrays())
    census.start()
    output = np.ones(3)
    kept = output + 1
    reference = weakref.ref(output)
    census.stop()
    output = None
    assert reference() is None
    assert kept.sum() == 6
    assert any(count.operands for count in census.counts())


def test_a_step_with_too_many_lines_gives_no_counts(monkeypatch):
    monkeypatch.setattr(module, "MOST_LINE_RUNS", 50)
    assert counted(["for _ in range(100):", "    len('')"]) == {}
