"""The tests marked `gpu`. Those that need TensorFlow or a second GPU skip without it, and are listed so."""

from collections import Counter

import pytest

from benchmarks.gpu.part import ROOT, Outcome, judged

MESSAGE_TAIL = 2000


class Recorder:
    """A plugin of pytest's that keeps how each test ended."""

    def __init__(self):
        self.tests = {}

    def pytest_runtest_logreport(self, report):
        if report.when != "call" and report.passed:
            return
        why = report.longrepr[2] if report.skipped else report.longreprtext[-MESSAGE_TAIL:]
        self.tests[report.nodeid] = {
            "outcome": report.outcome,
            "seconds": round(report.duration, 1),
            "why": why or None,
        }


def run(folder):
    # Collecting the other files would import Ray and TensorFlow.
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in file.read_text()]
    recorder = Recorder()
    flags = ["-v", "--tb=short", "-m", "gpu", "-p", "no:cacheprovider", f"--basetemp={folder / 'pytest'}"]
    status = pytest.main([*flags, *files], plugins=[recorder])

    counts = Counter(test["outcome"] for test in recorder.tests.values())
    figures = {"counts": dict(counts), "tests": recorder.tests}
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return Outcome("failed", figures, f"pytest exited with status {int(status)}.")
    if set(counts) == {"skipped"}:
        return Outcome("lacking", figures, "Every test skipped.")
    return judged(figures, [name for name, test in recorder.tests.items() if test["outcome"] == "failed"])
