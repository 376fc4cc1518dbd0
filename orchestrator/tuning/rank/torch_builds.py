"""What a PyTorch job builds, itself or through Hugging Face's or Lightning's trainer."""

import inspect
from functools import partial
from typing import Any

import torch
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from orchestrator.patching import around, on_import
from orchestrator.profiling import stacks
from orchestrator.spec.tuning import PROVED, Built, Finding, worst
from orchestrator.tuning.rank import setup
from orchestrator.tuning.rank.builds import PLAIN, Builds, frames, names_in
from orchestrator.tuning.rank.ddp import Wrapped
from orchestrator.tuning.rank.loaders import Loaders


def install(builds: Builds, is_script: bool) -> None:
    Loaders(builds)
    builds.watch("ddp", DistributedDataParallel, then=lambda built, ddp, _: Wrapped(builds, built, ddp))
    builds.watch("fsdp1", fsdp.FullyShardedDataParallel, then=_fsdp_made)
    for module in ("torch.distributed.fsdp", "orchestrator.backends.torch_fsdp") * hasattr(fsdp, "fully_shard"):
        on_import(module, lambda found: builds.watch("fsdp2", found, "fully_shard"))
    for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        builds.watch("optimizer", optimizer, then=_fusable)
    if is_script:
        builds.watch("threads", torch, "set_num_threads")
    around(torch.optim.Optimizer, "__init__", partial(_optimizer_made, builds))
    on_import("transformers.training_args", partial(_hugging_face, builds))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        on_import(f"{package}.trainer.trainer", lambda module: builds.watch("lightning", module.Trainer))
        on_import(f"{package}.strategies.ddp", lambda module: builds.watch("lightning_ddp", module.DDPStrategy))
    if builds.tuning.survey:
        step = setup.step_listener(builds)
        register_optimizer_step_pre_hook(lambda *_: step().update(threads=torch.get_num_threads()))


def _fsdp_made(built: Built, _: Any, arguments: dict[str, Any]) -> None:
    built.facts["strategy"] = getattr(arguments.get("sharding_strategy"), "name", "FULL_SHARD")


def _fusable(built: Built, optimizer: Any, _: Any) -> None:
    """The fused kernels take dense, real weights. A subclass may have an update of its own."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        finding = Finding("unproved", f"{type(optimizer).__name__} may have an update of its own")
    elif not all(each.is_floating_point() and each.is_contiguous() for each in weights):
        finding = Finding("unproved", "some weights are complex, or not contiguous")
    else:
        finding = PROVED
    built.findings["fusable"] = worst([built.findings.get("fusable", PROVED), finding])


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
                "batch_norm": any(hasattr(each, "running_mean") for each in model.modules()),
                "wrapped": any(map(builds.survey.of, ("ddp", "fsdp1", "fsdp2"))),
                "sharded": sum(isinstance(each, getattr(fsdp, "FSDPModule", ())) for each in model.modules()),
            }
            builds.run_statements(built, model)
            return


def _hugging_face(builds: Builds, module: Any) -> None:
    """Each subclass of its arguments has a constructor of its own, and all end here."""

    def settle(original: Any, arguments: Any) -> None:
        built = builds.here("hugging_face", type(arguments).__name__)
        built.facts = {key: value for key, value in vars(arguments).items() if isinstance(value, PLAIN)}
        built.facts["optim"] = str(getattr(arguments.optim, "value", arguments.optim))
        built.facts["parsed"] = any(
            frame.f_code.co_filename.endswith("hf_argparser.py") for frame in stacks.outward(inspect.currentframe())
        )
        for edit in builds.edits(built):
            setattr(arguments, str(edit.keyword), builds.value(edit))
        original(arguments)

    around(module.TrainingArguments, "__post_init__", settle)
