"""The hardware and the versions that the other parts ran on."""

import platform
from dataclasses import asdict

from benchmarks.gpu.part import Outcome
from orchestrator.node.hardware import describe, version_of

PACKAGES = ("torch", "triton", "transformers", "tensorflow", "numpy", "pandas")


def run(folder):
    versions = {"python": platform.python_version(), "linux": platform.release()}
    versions |= {package: version_of(package) for package in PACKAGES}
    return Outcome("ok", {"hardware": asdict(describe()), "versions": versions})
