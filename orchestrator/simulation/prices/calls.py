"""One call of an operator, as the simulated GPU describes it, and the work that it comes to."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Unit = Literal["fp8", "half", "tf32", "fp32", "fp64", "attention", "lanes"]
"""What does a kernel's arithmetic: the cores for products at some precision, or each thread's own instructions."""


class Work(NamedTuple):
    """What one kernel must do. Kernels of one `kind` come equally close to the GPU's rates."""

    kind: str
    unit: Unit
    operations: float
    bytes: float


class Tensor(NamedTuple):
    dtype: str
    """As torch's C++ names it: `Float`, `Half`, `BFloat16`."""
    item_bytes: int
    shape: list[int]
    strides: list[int]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """What it holds in memory, where a broadcast dimension counts once."""
        stored = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)
        return self.item_bytes * math.prod(stored)

    @property
    def layout(self) -> tuple[tuple[int, int], ...]:
        """The size and stride of each dimension that has several elements."""
        return tuple((size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a stretch of memory, in whatever order."""
        return 1 + sum((size - 1) * stride for size, stride in self.layout) == self.elements

    @property
    def has_channels_last(self) -> bool:
        return len(self.shape) > 3 and self.strides[1] == 1 and self.shape[1] > 1 and self.strides[-1] > 1


@dataclass(frozen=True)
class Call:
    name: str
    """Without its namespace: `addmm`."""
    launches: int = 1
    arguments: dict[str, Any] = field(default_factory=dict)
    """By their names in the operator's schema. Only tensors on the GPU, whole numbers and flags have values."""
    roles: dict[str, str] = field(default_factory=dict)
    """For each argument, `read`, `changed` in place, or `out`."""
    results: list[Any] = field(default_factory=list)
    """Those that are no argument."""
    pointwise: bool = False
    tf32: bool = False
    """Whether torch's settings let it compute fp32 products in TF32."""

    @classmethod
    def parse(cls, description: str | bytes, matmul_tf32: bool, convolution_tf32: bool) -> "Call":
        """Read what `description_of` in the simulated GPU's prices.cpp writes."""
        fields = json.loads(description, object_hook=lambda entry: Tensor(**entry) if "dtype" in entry else entry)
        name = fields["name"].removeprefix("aten::")
        return cls(
            name=name,
            launches=fields["launches"],
            arguments={argument: value for argument, _, value in fields["arguments"]},
            roles={argument: role for argument, role, _ in fields["arguments"]},
            results=fields["results"],
            pointwise=fields["pointwise"],
            tf32=convolution_tf32 if name.startswith("convolution") else matmul_tf32,
        )

    def tensors(self, *roles: str) -> list[Tensor]:
        """Return the tensors among the arguments that have one of these roles."""
        return list(tensors_in([value for name, value in self.arguments.items() if self.roles[name] in roles]))

    @property
    def inputs(self) -> list[Tensor]:
        return self.tensors("read", "changed")

    @property
    def outputs(self) -> list[Tensor]:
        return [*self.tensors("changed", "out"), *tensors_in(self.results)]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from tensors_in(item)


def bytes_of(tensors: list[Tensor]) -> int:
    return sum(tensor.bytes for tensor in tensors)
