"""Every private name of TensorFlow's and Keras's that this package relies on. Where one is missing, it fails."""

from collections.abc import Callable
from functools import partial
from typing import Any

from keras.src.backend.common.variables import Variable
from keras.src.optimizers.base_optimizer import BaseOptimizer
from tensorflow.python.distribute.distribute_lib import StrategyBase
from tensorflow.python.distribute.values import Mirrored
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from orchestrator.patching import around, hooked, replace, substitute

__all__ = [
    "BaseOptimizer",
    "FuncGraph",
    "Function",
    "GraphOrParentsInXlaContext",
    "Mirrored",
    "ResourceVariable",
    "StrategyBase",
]

KerasVariable = Variable  # In older releases, no weight is a `keras.Variable`.


def stop_all_reducing(optimizer: Any) -> None:
    """Patch a Keras 3 optimizer so that it does not all-reduce gradients, for which there is no public switch."""
    replace(getattr(optimizer, "inner_optimizer", optimizer), "_all_reduce_sum_gradients", lambda pairs: pairs)


def around_traced_calls(hook: Callable[..., Any]) -> None:
    """Hook each call of a traced function, from Python or from another trace. Its tensors come in a flat list."""
    around(ConcreteFunction, "_call_flat", hook)


def around_parts_of_traced_functions(hook: Callable[..., dict[str, Any]]) -> None:
    """Hook the method by which a traced function lists, by name, the objects that are to be saved with it.

    The hook is not shielded, since what was traced under the hooks must still be exportable once they are off.
    """
    substitute(ConcreteFunction, "_trackable_children", partial(hooked, hook, shielded=False))


def around_choice_to_validate(keras: Any, hook: Callable[..., bool]) -> None:
    """Hook the method by which `fit` decides whether to validate after an epoch."""
    around(keras.Model, "_should_eval", hook)


def captured_by(dataset: Any) -> list[Any]:
    """Return the tensors that a pipeline's functions have captured, in all its stages."""
    tensors = []
    for wrapper in dataset._functions():
        tensors += wrapper.function.captured_inputs
    for earlier_stage in dataset._inputs():
        tensors += captured_by(earlier_stage)
    return tensors
