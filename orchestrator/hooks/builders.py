"""The library calls that build or configure something, such as a loader, a model's wrapper or a trainer.

Each is patched once, when it gets its first listener. Listeners are called in the order of their `Layer` before the
call, when they may change its arguments, and in the opposite order after it.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from orchestrator.entry_points import Layer
from orchestrator.hooks import origins
from orchestrator.hooks.origins import Origin
from orchestrator.patching import around, when_imported
from orchestrator.trial.frames import current_stack, is_users


class Construction:
    """One intercepted call of a `Builder`. Listeners may change `args` and `kwargs` before the call is made."""

    def __init__(self, origin: Origin, function: Any, is_method: bool, args: Any, kwargs: dict[str, Any]) -> None:
        self.origin = origin
        self.is_method = is_method
        self.args = list(args)
        """For a method, the first is its object."""
        self.kwargs = dict(kwargs)
        self._function = function
        self._users_args = args
        self._users_kwargs = kwargs

    @property
    def instance(self) -> Any:
        """The object whose constructor or method this is."""
        return self.args[0]

    @property
    def called(self) -> str:
        """The name of the class or function, as the user would write it."""
        name: str = self._function.__name__
        return type(self.instance).__name__ if name.endswith("init__") else name

    @cached_property
    def given(self) -> dict[str, Any]:
        """The arguments by name and with their defaults, as they were before any listener changed them."""
        with contextlib.suppress(TypeError, ValueError):  # The call itself will say what is wrong with it.
            bound = inspect.signature(self._function).bind(*self._users_args, **self._users_kwargs)
            bound.apply_defaults()
            return bound.arguments | bound.kwargs
        return {}

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each argument that has one."""
        return defaults_of(self._function)

    def set_argument(self, name: str, value: Any) -> None:
        """Change an argument, whether it was passed by keyword or by position."""
        position = list(inspect.signature(self._function).parameters).index(name)
        if name not in self.kwargs and position < len(self.args):
            self.args[position] = value
        else:
            self.kwargs[name] = value

    @contextlib.contextmanager
    def by_name(self) -> Iterator[dict[str, Any]]:
        """Yield the present arguments in a dict by name, however they were passed, and keep the changes to it."""
        bound = inspect.signature(self._function).bind(*self.args, **self.kwargs)
        yield bound.arguments
        self.args = list(bound.args)
        self.kwargs = bound.kwargs


def defaults_of(function: Any) -> dict[str, Any]:
    """Return the defaults in a function's signature, or none if Python cannot read it."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {each.name: each.default for each in parameters if each.default is not each.empty}


Listener = Callable[[Construction], object]


class Builder:
    """Intercepts the library calls that build one kind of object, and runs listeners before and after each."""

    def __init__(self, kind: str, *references: str) -> None:
        """Name the calls to intercept. Each reference is a `module:Class.method` or `module:function`."""
        self.kind = kind
        self._references = references
        self._patched = False
        self._before: list[tuple[Layer, Listener]] = []
        self._after: list[tuple[Layer, Listener]] = []

    def before(self, layer: Layer, listener: Listener) -> None:
        self._before.append((layer, listener))
        self._before.sort(key=lambda pair: pair[0])
        self.follow()

    def after(self, layer: Layer, listener: Listener) -> None:
        self._after.append((layer, listener))
        self._after.sort(key=lambda pair: -pair[0])
        self.follow()

    def follow(self) -> None:
        """Patch these calls, if not yet done, so that the user's line behind each is recorded."""
        if not self._patched:
            self._patched = True
            for reference in self._references:
                when_imported(reference, self._patch)

    def _patch(self, owner: Any, name: str) -> None:
        around(owner, name, partial(self._call, inspect.isclass(owner)))

    def _call(self, is_method: bool, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        construction = Construction(self._origin(args, kwargs), original, is_method, args, kwargs)
        for _, listener in self._before:
            listener(construction)
        result = original(*construction.args, **construction.kwargs)
        for _, listener in self._after:
            listener(construction)
        return result

    def _origin(self, args: Any, kwargs: dict[str, Any]) -> Origin:
        return origins.here(self.kind)


class LoaderBuilder(Builder):
    """Remembers each `DataLoader`'s origin.

    Trainers build the user's loader again with a sampler of their own. Such a copy gets the origin of the loader that
    it copies. The data set alone does not tell which that is, since training and validation may share one.
    """

    def __init__(self, kind: str, *references: str) -> None:
        super().__init__(kind, *references)
        self._origins: dict[int, Origin] = {}
        """By the ids of the living loaders, since a user's subclass need not be hashable."""
        self._datasets: dict[int, int] = {}
        """The ids of their data sets."""

    def origin_of(self, loader: Any) -> Origin | None:
        """Return the user's call that built a loader, or None if it was built before `follow` was called."""
        return self._origins.get(id(loader))

    def _origin(self, args: Any, kwargs: dict[str, Any]) -> Origin:
        loader, *others = args
        dataset = others[0] if others else kwargs.get("dataset")
        origin = self._origin_of_copied(dataset) or origins.here(self.kind)
        self._origins[id(loader)] = origin
        self._datasets[id(loader)] = id(dataset)
        weakref.finalize(loader, self._forget, id(loader))
        return origin

    def _forget(self, loader_id: int) -> None:
        self._origins.pop(loader_id, None)
        self._datasets.pop(loader_id, None)

    def _origin_of_copied(self, dataset: Any) -> Origin | None:
        """Return the origin of the loader that a library is copying, or None if it is copying none.

        That is a loader of the same data set among the local variables of the library's frames. They are read only if
        there is such a loader: before Python 3.13 that keeps their values alive, even a checkpoint that is deleted.
        """
        if id(dataset) not in self._datasets.values():
            return None
        for frame in takewhile(lambda frame: not is_users(frame.f_code.co_filename), current_stack()):
            for value in frame.f_locals.values():
                if id(value) in self._origins and vars(value).get("dataset") is dataset:
                    return self._origins[id(value)]
        return None


def _in_lightning(path: str) -> list[str]:
    return [f"{package}.{path}" for package in ("lightning.pytorch", "pytorch_lightning")]


def _in_keras(path: str) -> list[str]:
    return [f"{package}:{path}" for package in ("keras", "tf_keras")]


LOADER = LoaderBuilder("loader", "torch.utils.data:DataLoader.__init__")
DDP = Builder("ddp", "torch.nn.parallel:DistributedDataParallel.__init__")
FSDP1 = Builder("fsdp1", "torch.distributed.fsdp:FullyShardedDataParallel.__init__")
FSDP2 = Builder("fsdp2", "torch.distributed.fsdp:fully_shard")
DEEPSPEED = Builder("deepspeed", "deepspeed:DeepSpeedEngine.__init__")
THREADS = Builder("threads", "torch:set_num_threads")
ANY_OPTIMIZER = Builder("any_optimizer", "torch.optim:Optimizer.__init__")
FUSABLE_OPTIMIZER = Builder("optimizer", *(f"torch.optim:{name}.__init__" for name in ("Adam", "AdamW", "SGD")))

# Each subclass of the arguments has a constructor of its own, and all of those end here.
TRAINING_ARGUMENTS = Builder("hugging_face", "transformers.training_args:TrainingArguments.__post_init__")
HUGGING_FACE_TRAINER = Builder("hugging_face_trainer", "transformers.trainer:Trainer.__init__")
ACCELERATOR = Builder("accelerator", "accelerate.accelerator:Accelerator.__init__")
BATCH_DISPATCHER = Builder("dispatcher", "accelerate.data_loader:DataLoaderDispatcher.__init__")

LIGHTNING_TRAINER = Builder("lightning", *_in_lightning("trainer.trainer:Trainer.__init__"))
LIGHTNING_DDP = Builder("lightning_ddp", *_in_lightning("strategies.ddp:DDPStrategy.__init__"))
LIGHTNING_CHECKPOINT = Builder("checkpoint", *_in_lightning("callbacks.model_checkpoint:ModelCheckpoint.__init__"))
FABRIC = Builder("fabric", "lightning.fabric.fabric:Fabric.__init__", "lightning_fabric.fabric:Fabric.__init__")

KERAS_COMPILE = Builder("compile", *_in_keras("Model.compile"))
KERAS_FIT = Builder("fit", *_in_keras("Model.fit"))
KERAS_CHECKPOINT = Builder("checkpoint", *_in_keras("callbacks.ModelCheckpoint.__init__"))
KERAS_JOB = Builder("keras_job", "orchestrator.job:KerasJob.__init__")
