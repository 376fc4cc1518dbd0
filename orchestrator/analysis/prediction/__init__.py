"""Throughput where nothing was measured, with an 80% interval and the basis of each figure."""

from orchestrator.analysis.prediction.asking import predict

__all__ = ["predict"]
