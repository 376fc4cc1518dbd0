"""Counts samples, updates and tokens inside compiled steps, in such a way that reading the count waits for no GPU."""

import threading
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.backends import tf_private as private


class Tally:
    """A graph adds to a variable on the CPU. XLA keeps to one device, so there the function's caller adds for it."""

    def __init__(self) -> None:
        self._eager = np.zeros(3, int)
        self._variables: dict[bool, Any] = {}
        self._owed: dict[Any, list[tuple[Any, bool]]] = {}
        self._lock = threading.Lock()
        private.around_traced_calls(self._called)

    def add(self, first: Any = None, tokens: bool = False) -> None:
        """A batch, by the model's first input, or else an update."""
        if tf.executing_eagerly():
            with self._lock:
                self._eager += [int(each) for each in _amounts(first, tokens)]
            return
        graph = tf.compat.v1.get_default_graph()
        xla = private.GraphOrParentsInXlaContext(graph)
        # The body of a loop or a branch is a subclass, and the caller cannot know how often that runs.
        if xla and type(graph) is private.FuncGraph and (_known(first, tokens) or _is_argument(first, graph)):
            self._owed.setdefault(graph, []).append((first, tokens))
            return
        with self._lock:
            if xla not in self._variables:
                # Not `tf.Variable`, which a strategy would mirror and a `tf.function` would claim.
                with tf.init_scope(), tf.device(None if xla else "/CPU:0"):
                    self._variables[xla] = private.ResourceVariable(tf.zeros(3, tf.int64), trainable=False)
        amount = tf.stack([tf.cast(each, tf.int64) for each in _amounts(first, tokens)])
        tf.raw_ops.AssignAddVariableOp(resource=self._variables[xla].handle, value=amount)

    def read(self) -> list[int]:
        return list(sum((each.numpy() for each in self._variables.values()), self._eager).tolist())

    def _called(self, original: Any, function: Any, tensor_inputs: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(function, tensor_inputs, *args, **kwargs)
        for first, tokens in self._owed.get(function.graph, ()):
            pairs = zip(function.graph.inputs, tensor_inputs, strict=False)
            given = first if _known(first, tokens) else next(value for place, value in pairs if place is first)
            self.add(given, tokens)
        return result


def _known(first: Any, tokens: bool) -> bool:
    return first is None or (not isinstance(first, tf.RaggedTensor) and None not in list(first.shape[: 1 + tokens]))


def _is_argument(first: Any, graph: Any) -> bool:
    symbolic = tf.is_symbolic_tensor(first) and first.graph is graph and first.op.type == "Placeholder"
    return symbolic and not any(first is captured for captured in graph.internal_captures)


def _amounts(first: Any, tokens: bool) -> list[Any]:
    if first is None:
        return [0, 1, 0]
    if isinstance(first, tf.RaggedTensor):
        return [first.nrows(), 0, tf.shape(first.values)[0] if tokens else 0]
    shape = first.shape if _known(first, tokens) else tf.shape(first)
    return [shape[0], 0, (shape[0] * shape[1] if len(first.shape) > 1 else shape[0]) if tokens else 0]
