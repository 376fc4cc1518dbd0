"""Throughput where nothing was measured, with an 80% interval and the basis of each figure."""

from orchestrator.analysis.prediction.asking import predict
from orchestrator.analysis.prediction.family import Prediction

__all__ = ["Prediction", "predict"]
