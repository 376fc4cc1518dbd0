"""Finds the parameters of a PyTorch model that are trainable and never trained, and the line that adds them to it.

They get no gradient, or are in no optimizer. DDP all-reduces them all the same, and searches the graph for them.
"""

import weakref
from collections.abc import Collection, Iterator
from typing import Any

from orchestrator.entry_points import Layer
from orchestrator.hooks import builders, events
from orchestrator.hooks.origins import CallSpan, users_call
from orchestrator.patching import on_import
from orchestrator.settings.places import Places
from orchestrator.spec.setting import Setting, SettingKey

FEWEST_STEPS = 8
_WRAPPED_AS = ("module", "_orig_mod", "_forward_module", "_original_module")
"""The attributes in which DDP, `torch.compile` and Lightning keep the model that they wrap."""


class Gradients:
    """Watches which parameters are updated from a gradient, and freezes those that `resets` names."""

    def __init__(self, resets: Collection[SettingKey]) -> None:
        self._to_freeze = [path for key in resets if key.kind == "parameters" for path in key.name.split(",")]
        self._parents: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._added_at: dict[tuple[int, str], CallSpan | None] = {}
        self._optimized: set[int] = set()
        self._with_gradient: set[int] = set()
        self._not_optimized: list[Any] = []
        self._model: Any = None
        self._steps = 0
        self._searches_graph = False
        self._is_sharded = False

        on_import("torch.nn.modules.module", self._follow_registrations)
        builders.ANY_OPTIMIZER.after(Layer.TUNING, self._optimizer_built)
        builders.DDP.before(Layer.TUNING, self._wrapping)
        events.subscribe(events.GradientsReady, self._gradients_ready)
        events.subscribe(events.Stepped, self._stepped)

    def settings(self, places: Places, workers: int) -> Iterator[Setting]:
        """Yield one setting for all the parameters that were never trained, at the line that adds the most of them."""
        if self._model is None or self._is_sharded or self._steps < FEWEST_STEPS:
            return
        parts = sorted(self._untrained_parts(self._model, ""), key=lambda part: -_size(part[2]))
        if not parts:
            return
        untrained = {id(weight): weight for *_, weights in parts for weight in weights}
        trainable = [weight for weight in self._model.parameters() if weight.requires_grad]
        share = _size(list(untrained.values())) / _size(trainable)
        gets_gradients = bool(self._with_gradient & untrained.keys())
        path, span, _ = parts[0]
        yield Setting(
            SettingKey("parameters", "model", ",".join(part[0] for part in parts)),
            name="requires_grad",
            text=f"training {path}",
            where=places.of_call(span),
            default=False,
            suspicion=1.0 if gets_gradients or workers > 1 else 0.0,
            facts={
                "part": path,
                "parameters": _size(list(untrained.values())),
                "share": share,
                "other_parts": len(parts) - 1,
                "steps": self._steps,
                "gets_gradients": gets_gradients,
                "searches_graph": self._searches_graph,
            },
        )

    def _untrained_parts(self, module: Any, prefix: str) -> Iterator[tuple[str, CallSpan | None, list[Any]]]:
        """Yield the largest parts of a module in which nothing is trained: their path, line and trainable weights."""
        parts = [(name, None, [weight]) for name, weight in module.named_parameters(recurse=False)]
        parts += [(name, child, list(child.parameters())) for name, child in module.named_children()]
        for name, child, weights in parts:
            trainable = [weight for weight in weights if weight.requires_grad]
            if trainable and not any(map(self._is_trained, trainable)):
                yield prefix + name, self._added_at.get((id(module), name)), trainable
            elif child is not None:
                yield from self._untrained_parts(child, f"{prefix}{name}.")

    def _is_trained(self, weight: Any) -> bool:
        return id(weight) in self._with_gradient and id(weight) in self._optimized

    def _follow_registrations(self, torch_module: Any) -> None:
        torch_module.register_module_module_registration_hook(self._added)
        torch_module.register_module_parameter_registration_hook(self._added)

    def _added(self, parent: Any, name: str, _part: Any) -> None:
        if not self._steps:
            self._parents[id(parent)] = parent
            self._added_at[id(parent), name] = users_call()

    def _optimizer_built(self, construction: builders.Construction) -> None:
        groups = construction.instance.param_groups
        self._optimized.update(id(weight) for group in groups for weight in group["params"])

    def _wrapping(self, construction: builders.Construction) -> None:
        self._searches_graph |= bool(construction.given.get("find_unused_parameters"))
        if self._to_freeze and self._freeze(_unwrapped(construction.given["module"])):
            construction.set_argument("find_unused_parameters", False)

    def _gradients_ready(self, event: events.GradientsReady) -> None:
        if self._model is None and event.weights:
            self._find_model(event.weights)
        for weight in (*event.weights, *self._not_optimized):
            if id(weight) not in self._with_gradient and weight.grad is not None:
                self._with_gradient.add(id(weight))
        self._optimized.update(map(id, event.weights))

    def _find_model(self, optimized: list[Any]) -> None:
        """Take the outermost module that holds the first optimized weight for the model."""
        parents = list(self._parents.values())
        holding = [parent for parent in parents if any(weight is optimized[0] for weight in parent.parameters())]
        if not holding:
            self._parents.clear()
            return
        self._model = _unwrapped(max(holding, key=lambda parent: len(list(parent.modules()))))
        known = set(map(id, optimized))
        self._not_optimized = [weight for weight in self._model.parameters() if id(weight) not in known]
        # A rank of a sharded model has no gradient for the parts that others hold, and updates copies of the rest.
        kinds = {type(parent).__name__ for parent in parents}
        self._is_sharded = any(name.startswith(("FSDP", "FullySharded", "DeepSpeed")) for name in kinds)

    def _stepped(self, _: events.Stepped) -> None:
        self._steps += 1
        if self._steps == 1 and self._to_freeze and self._model is not None:  # No DDP has wrapped it.
            self._freeze(self._model)

    def _freeze(self, model: Any) -> bool:
        """Freeze the parts to reset, and return whether the model has any."""
        prefixes = tuple(f"{path}." for path in self._to_freeze)
        weights = [weight for name, weight in model.named_parameters() if f"{name}.".startswith(prefixes)]
        for weight in weights:
            weight.requires_grad_(False)
        return bool(weights)


def _unwrapped(model: Any) -> Any:
    children = dict(model.named_children())
    if len(children) == 1 and next(iter(children)) in _WRAPPED_AS:
        return _unwrapped(*children.values())
    return model


def _size(weights: list[Any]) -> int:
    return sum(weight.numel() for weight in weights)
