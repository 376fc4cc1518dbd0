"""What a PyTorch job builds, itself or through Hugging Face's or Lightning's trainer."""

import inspect
import weakref
from functools import partial
from typing import Any

import torch
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset

from orchestrator.measure import stacks
from orchestrator.measure.tuning import seeded, setup
from orchestrator.measure.tuning.builds import PLAIN, Builds, frames, names_in
from orchestrator.measure.tuning.ddp import Wrapped
from orchestrator.patching import around, on_import
from orchestrator.spec.trial import Trial
from orchestrator.spec.tuning import Built


def install(builds: Builds, trial: Trial) -> None:
    _loaders(builds)
    builds.watch("ddp", DistributedDataParallel, then=lambda built, ddp, _: Wrapped(builds, built, ddp))
    builds.watch("fsdp1", fsdp.FullyShardedDataParallel)
    for module in ("torch.distributed.fsdp", "orchestrator.backends.torch_fsdp") * hasattr(fsdp, "fully_shard"):
        on_import(module, lambda found: builds.watch("fsdp2", found, "fully_shard"))
    for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        builds.watch("optimizer", optimizer)
    if trial.script:
        builds.watch("threads", torch, "set_num_threads")
    around(torch.optim.Optimizer, "__init__", partial(_optimizer_made, builds))
    on_import("transformers.training_args", partial(_hugging_face, builds))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        on_import(f"{package}.trainer.trainer", lambda module: builds.watch("lightning", module.Trainer))
        on_import(f"{package}.strategies.ddp", lambda module: builds.watch("lightning_ddp", module.DDPStrategy))
    if builds.tuning.survey:
        step = setup.step_listener(builds)
        register_optimizer_step_pre_hook(lambda *_: step().update(threads=torch.get_num_threads()))
    if trial.steps:
        seeded.install()


def _loaders(builds: Builds) -> None:
    """Trainers build the user's loader again, around the same data."""
    by_data: dict[int, Built] = {}
    by_loader: weakref.WeakKeyDictionary[Any, Built] = weakref.WeakKeyDictionary()

    def made(built: Built, loader: Any, _: Any) -> None:
        by_loader[loader] = by_data[id(loader.dataset)] = built
        built.facts |= {"iterable": isinstance(loader.dataset, IterableDataset)}
        built.facts.setdefault("unread", True)

    def rebuilt(arguments: dict[str, Any]) -> Built | None:
        by_library = not frames() or _nearest_outsider() is not frames()[0]
        return by_data.get(id(arguments.get("dataset"))) if by_library else None

    def read(original: Any, loader: Any) -> Any:
        if loader in by_loader:
            by_loader[loader].facts["unread"] = False
        return original(loader)

    builds.watch("loader", DataLoader, then=made, same_as=rebuilt)
    around(DataLoader, "__iter__", read)


def _nearest_outsider() -> Any:
    outward = stacks.outward(inspect.currentframe())
    return next(frame for frame in outward if not frame.f_globals.get("__name__", "").startswith("orchestrator."))


def _optimizer_made(builds: Builds, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    setup.reached(builds)
    weight = optimizer.param_groups[0]["params"][0] if optimizer.param_groups[0]["params"] else None
    for frame in stacks.outward(inspect.currentframe()):
        models = [
            (name + ".module", value.module) if isinstance(value, DistributedDataParallel) else (name, value)
            for name, value in names_in(frame)
            if issubclass(type(value), torch.nn.Module) and any(each is weight for each in value.parameters())
        ]
        if models:
            name, model = max(models, key=lambda pair: (len(list(pair[1].modules())), -len(pair[0])))
            built = builds.here("model")
            built.name = name if frame in frames()[:1] else None
            built.facts = {
                "convolutions": any(each.dim() == 4 for each in model.parameters()),
                "sharded": sum(isinstance(each, getattr(fsdp, "FSDPModule", ())) for each in model.modules()),
            }
            builds.run_statements(built, model)
            return


def _hugging_face(builds: Builds, module: Any) -> None:
    """Each subclass of its arguments has a constructor of its own, and all end here."""

    def settle(original: Any, arguments: Any) -> None:
        built = builds.here("hugging_face", type(arguments).__name__)
        built.facts = {key: value for key, value in vars(arguments).items() if isinstance(value, PLAIN)}
        built.facts["parsed"] = any(
            frame.f_code.co_filename.endswith("hf_argparser.py") for frame in stacks.outward(inspect.currentframe())
        )
        for edit in builds.edits(built):
            setattr(arguments, str(edit.keyword), builds.value(edit))
        original(arguments)

    around(module.TrainingArguments, "__post_init__", settle)
