"""Counts samples, updates and tokens inside compiled steps, in such a way that reading the count waits for no GPU."""

import threading
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orchestrator.frameworks.tensorflow import private


class Totals(NamedTuple):
    samples: int = 0
    updates: int = 0
    tokens: int = 0


class _Addition(NamedTuple):
    """One increment of the tally: a batch, given by the model's first input, or an update if that is None."""

    first_input: Any = None
    has_tokens: bool = False

    def is_static(self) -> bool:
        """Return whether its amounts are known while tracing."""
        if self.first_input is None:
            return True
        if isinstance(self.first_input, tf.RaggedTensor):
            return False
        dimensions = 2 if self.has_tokens else 1
        return None not in list(self.first_input.shape[:dimensions])

    def amounts(self) -> list[Any]:
        """Return what it adds to each of the `Totals`, as numbers or tensors."""
        first = self.first_input
        if first is None:
            return [0, 1, 0]
        if isinstance(first, tf.RaggedTensor):
            return [first.nrows(), 0, tf.shape(first.values)[0] if self.has_tokens else 0]
        shape = first.shape if self.is_static() else tf.shape(first)
        if not self.has_tokens:
            return [shape[0], 0, 0]
        return [shape[0], 0, shape[0] * shape[1] if len(first.shape) > 1 else shape[0]]


class _Exported(tf.saved_model.experimental.TrackableResource):
    """Stands for a tally's variable in a SavedModel, which refuses a function that uses anything that it does not hold.

    Whoever loads the model gets new totals that nothing reads. So the model's variables and checkpoint stay its own.
    """

    def __init__(self, variable: Any, in_xla: bool) -> None:
        super().__init__(device="" if in_xla else "CPU")
        self._handle = variable.handle
        self._name = "orchestrator_tally_xla" if in_xla else "orchestrator_tally"

    @property
    def resource_handle(self) -> Any:
        return self._handle

    def _create_resource(self) -> Any:
        return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[3], shared_name=self._name)

    def _initialize(self) -> None:
        tf.raw_ops.AssignVariableOp(resource=self._handle, value=tf.zeros(3, tf.int64))


class Tally:
    """Running totals that eager code, graphs and XLA functions all add to.

    Eager code adds to an array, and a graph to a variable on the CPU. An XLA function keeps to one device, so its
    additions are put off, and its caller makes them. Only where the caller cannot know the amounts does the
    function add to a variable on its own device.
    """

    def __init__(self) -> None:
        self._eager = np.zeros(3, int)
        self._variables: dict[bool, Any] = {}
        """By whether XLA adds to it."""
        self._exported: dict[bool, _Exported] = {}
        self._put_off: dict[Any, list[_Addition]] = {}
        """By the graph whose callers must make them."""
        self._lock = threading.Lock()
        private.around_traced_calls(self._traced_function_called)
        private.around_parts_of_traced_functions(self._parts_listed)

    def add_batch(self, first_input: Any, has_tokens: bool) -> None:
        self._add(_Addition(first_input, has_tokens))

    def add_update(self) -> None:
        self._add(_Addition())

    def read(self) -> Totals:
        totals = sum((variable.numpy() for variable in self._variables.values()), self._eager)
        return Totals(*totals.tolist())

    def _add(self, addition: _Addition) -> None:
        """Add to the totals now in eager mode. In a graph, add an operation that does, or leave it to the caller."""
        if tf.executing_eagerly():
            with self._lock:
                self._eager += [int(amount) for amount in addition.amounts()]
            return
        if not tf.compat.v1.executing_eagerly_outside_functions():  # An export's own graph, which never runs here.
            return
        graph = tf.compat.v1.get_default_graph()
        in_xla = private.GraphOrParentsInXlaContext(graph)
        # The body of a loop or a branch is a subclass, and the caller cannot know how often that runs.
        runs_once = type(graph) is private.FuncGraph
        if in_xla and runs_once and (addition.is_static() or _is_argument(addition.first_input, graph)):
            self._put_off.setdefault(graph, []).append(addition)
            return
        variable = self._variable(in_xla)
        amounts = tf.stack([tf.cast(amount, tf.int64) for amount in addition.amounts()])
        tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=amounts)

    def _variable(self, in_xla: bool) -> Any:
        with self._lock:
            if in_xla not in self._variables:
                # Not `tf.Variable`, which a strategy would mirror and a `tf.function` would claim.
                with tf.init_scope(), tf.device(None if in_xla else "/CPU:0"):
                    self._variables[in_xla] = private.ResourceVariable(tf.zeros(3, tf.int64), trainable=False)
                    self._exported[in_xla] = _Exported(self._variables[in_xla], in_xla)
            return self._variables[in_xla]

    def _parts_listed(self, original: Any, function: Any, save_type: Any = "checkpoint", **kwargs: Any) -> Any:
        """Have a function that adds to the tally exported with it."""
        parts = original(function, save_type, **kwargs)
        if save_type == "savedmodel":
            for in_xla, exported in self._exported.items():
                if any(captured is exported.resource_handle for captured in function.captured_inputs):
                    parts[f"tally_{in_xla:d}"] = exported
        return parts

    def _traced_function_called(
        self, original: Any, function: Any, tensor_inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a traced function, and then make the additions that it deferred, using its real arguments."""
        result = original(function, tensor_inputs, *args, **kwargs)
        for addition in self._put_off.get(function.graph, ()):
            if not addition.is_static():
                pairs = zip(function.graph.inputs, tensor_inputs, strict=False)
                given = next(value for placeholder, value in pairs if placeholder is addition.first_input)
                addition = addition._replace(first_input=given)
            self._add(addition)
        return result


def _is_argument(tensor: Any, graph: Any) -> bool:
    """Return whether the tensor is one that the graph's caller passes in."""
    is_placeholder = tf.is_symbolic_tensor(tensor) and tensor.graph is graph and tensor.op.type == "Placeholder"
    return is_placeholder and not any(tensor is captured for captured in graph.internal_captures)
