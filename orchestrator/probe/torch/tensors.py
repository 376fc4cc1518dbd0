"""PyTorch's part in the census of a profile."""

import contextlib
import hashlib
from typing import Any

import torch

from orchestrator.frameworks.torch.private import has_compiled

_VALUES_A_DIMENSION = 4
_MOST_VALUES = 256


class TorchTensors:
    def size(self, value: Any) -> int:
        # Subclasses are left alone: weights do not grow with the data, and reading a DTensor can start a collective.
        return value.numel() if type(value) is torch.Tensor and not value.is_nested else 0

    def fingerprint(self, tensor: Any) -> str | None:
        with contextlib.suppress(RuntimeError):  # It is sparse, or has no values of its own, as inside `vmap`.
            capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
            if not capturing and tensor.untyped_storage().size():  # FSDP frees the storage behind its views.
                spread = tuple(slice(None, None, max(1, length // _VALUES_A_DIMENSION)) for length in tensor.shape)
                values = tensor.detach()[spread].flatten()[:_MOST_VALUES].tolist()
                return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
        return None

    def compiles(self) -> bool:
        return has_compiled()
