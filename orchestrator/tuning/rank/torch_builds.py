"""What a PyTorch job builds, itself or through Hugging Face's or Lightning's trainer."""

from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from orchestrator.entry_points import Layer
from orchestrator.frameworks.torch.private import has_compiled
from orchestrator.hooks import builders, origins
from orchestrator.hooks.builders import Construction
from orchestrator.spec.tuning import PROVED, Built, Finding, worst
from orchestrator.trial.frames import current_stack, users_frames
from orchestrator.tuning.rank import setup
from orchestrator.tuning.rank.builds import Builds, names_in, plain_values, value_of
from orchestrator.tuning.rank.ddp import ddp_built
from orchestrator.tuning.rank.loaders import LoaderSurvey


class _NamedModel(NamedTuple):
    name: str
    model: Any


def install(builds: Builds, is_script: bool) -> None:
    """Hook PyTorch's loaders, wrappers and optimizers, and the trainers, to record and edit their construction."""
    builds.follow(builders.DDP, then=partial(ddp_built, builds))
    builds.follow(builders.FSDP1, then=_fsdp1_built)
    if hasattr(fsdp, "fully_shard"):
        builds.follow(builders.FSDP2)
    builds.follow(builders.FUSABLE_OPTIMIZER, then=_check_fusable)
    builds.follow(builders.LIGHTNING_TRAINER)
    builds.follow(builders.LIGHTNING_DDP)
    if is_script:  # A job's threads are set by its session.
        builds.follow(builders.THREADS)
    builders.ANY_OPTIMIZER.after(Layer.TUNING, partial(_optimizer_built, builds))
    builders.TRAINING_ARGUMENTS.before(Layer.TUNING, partial(_training_arguments_built, builds))
    if builds.tuning.survey:
        LoaderSurvey(builds)
        process = setup.ProcessSurvey(builds)
        register_optimizer_step_pre_hook(lambda *_: process.step(torch.get_num_threads(), has_compiled()))
    else:
        builds.follow(builders.LOADER)


def _fsdp1_built(built: Built, construction: Construction) -> None:
    built.facts["strategy"] = getattr(construction.given.get("sharding_strategy"), "name", "FULL_SHARD")


def _check_fusable(built: Built, construction: Construction) -> None:
    """Record the optimizer's `fusable` finding: proved for Adam, AdamW or SGD on contiguous float weights."""
    optimizer = construction.instance
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        finding = Finding("unproved", f"{type(optimizer).__name__} may have an update of its own")
    elif not all(weight.is_floating_point() and weight.is_contiguous() for weight in weights):
        finding = Finding("unproved", "some weights are complex, or not contiguous")
    else:
        finding = PROVED
    built.findings["fusable"] = worst([built.findings.get("fusable", PROVED), finding])


def _optimizer_built(builds: Builds, construction: Construction) -> None:
    """Run the "setup" edits, then find the model that holds this optimizer's weights, and record and edit it."""
    setup.reached(builds)
    weights = construction.instance.param_groups[0]["params"]
    if not weights:
        return
    for frame in current_stack():
        named = _model_holding(weights[0], frame)
        if named:
            built = builds.built(origins.here("model"))
            # A patch can use the name only if the line that builds the optimizer can.
            built.name = named.name if frame in users_frames()[:1] else None
            built.facts = _model_facts(builds, named.model)
            builds.run_statements(built, named.model)
            return


def _model_holding(weight: Any, frame: FrameType) -> _NamedModel | None:
    """Return the largest module that holds the weight and has a name in the frame, by its shortest name."""
    candidates = []
    for name, value in names_in(frame):
        # Not `isinstance`, which would wake a lazy proxy.
        if not issubclass(type(value), torch.nn.Module) or not any(held is weight for held in value.parameters()):
            continue
        if isinstance(value, DistributedDataParallel):
            candidates.append(_NamedModel(f"{name}.module", value.module))
        else:
            candidates.append(_NamedModel(name, value))
    return max(candidates, key=lambda named: (len(list(named.model.modules())), -len(named.name)), default=None)


def _model_facts(builds: Builds, model: Any) -> dict[str, Any]:
    sharded_class = getattr(fsdp, "FSDPModule", ())
    return {
        "convolutions": any(weight.dim() == 4 for weight in model.parameters()),
        "batch_norm": any(hasattr(module, "running_mean") for module in model.modules()),
        "wrapped": any(map(builds.survey.of, ("ddp", "fsdp1", "fsdp2"))),
        "sharded": sum(isinstance(module, sharded_class) for module in model.modules()),
    }


def _training_arguments_built(builds: Builds, construction: Construction) -> None:
    """Note and edit Hugging Face's arguments, which by now are the attributes of their object."""
    arguments = construction.instance
    built = builds.built(construction.origin, construction.called)
    built.facts = plain_values(vars(arguments))
    built.facts["optim"] = str(getattr(arguments.optim, "value", arguments.optim))
    built.facts["parsed"] = any(frame.f_code.co_filename.endswith("hf_argparser.py") for frame in current_stack())
    for edit in builds.edits(built.kind, built.number):
        setattr(arguments, str(edit.keyword), value_of(edit))
