"""Each remaining remedy, in a script that meets its condition and in one that does not."""

import copy
import pickle

import pytest
import torch

from orchestrator.remedies.case import Case
from orchestrator.remedies.conditions import ALWAYS
from orchestrator.remedies.table import REMEDIES
from orchestrator.spec.tuning import Built, Survey
from tests.simulate import point

SCRIPT = """
torch.set_num_threads(1)
for fold in {folds}:
    net = nn.Sequential(nn.Conv2d(1, 1, 1), {layer})
    net.register_buffer("mask", torch.ones(1))
    model = DDP(net, find_unused_parameters=True)
    opt = {optimizer}(model.parameters())
    for step in range(100):
        model(torch.rand(2, 1, 2, 2)).sum().backward()
        opt.step()
        if step == 50:
            {late}
"""
USUAL = {"folds": "[0]", "layer": "nn.Tanh()", "optimizer": "torch.optim.Adam", "late": "pass"}


def verdict(case, name):
    remedy = REMEDIES[name]
    return remedy.condition.check(case.survey, case.built(remedy.about)[0]).verdict


def test_a_plain_script_meets_what_can_be_proved_and_nothing_else(survey):
    case = survey(SCRIPT.format(**USUAL).replace("for fold in [0]:", "if True:"))
    proved = ["bucket_cap_mb", "gradient_as_bucket_view", "num_threads", "fused", "gc_freeze", "compile"]
    proved += ["micro_batch"]
    unseen = ["find_unused_parameters", "static_graph", "broadcast_buffers", "gc_threshold", "compression", "bf16"]
    unseen += ["channels_last"]  # It would come after DDP.
    assert {name: verdict(case, name) for name in proved + unseen} == (
        dict.fromkeys(proved, "proved") | dict.fromkeys(unseen, "unproved")
    )


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("bucket_cap_mb", {"late": "model.register_comm_hook(None, print)"}),
        ("gradient_as_bucket_view", {"late": "kept = net[0].weight.grad"}),
        ("num_threads", {"late": "chunks = torch.get_num_threads()"}),
        ("fused", {"late": "opt.add_param_group({'params': []})"}),
        ("fused", {"optimizer": "type('Mine', (torch.optim.SGD,), {})"}),
        ("fused", {"late": "torch.amp.GradScaler(); opt.load_state_dict({})"}),
        ("gc_freeze", {"folds": "range(5)"}),
        ("compile", {"late": "net[0].register_forward_hook(print)"}),
        ("micro_batch", {"layer": "nn.BatchNorm2d(1)"}),
    ],
)
def test_a_remedy_is_not_proved_where_its_condition_may_fail(survey, name, parts):
    assert verdict(survey(SCRIPT.format(**USUAL | parts)), name) == "unproved"


@pytest.mark.parametrize(("late", "expected"), [("pass", "proved"), ("net(x).view(-1)", "unproved")])
def test_channels_last_needs_code_that_takes_any_strides(survey, late, expected):
    source = SCRIPT.format(**USUAL | {"late": late}).replace("DDP(net, find_unused_parameters=True)", "net")
    assert verdict(survey(source), "channels_last") == expected


def case_of(*built, workers=2, **settings):
    return Case(point(workers, workload="train.py", **settings), Survey(list(built)))


@pytest.mark.parametrize("name", ["reshard_after_forward", "shard_grad_op", "forward_prefetch"])
def test_what_takes_more_memory_is_never_proved(name):
    facts = {"strategy": "FULL_SHARD", "forward_prefetch": False}
    case = case_of(Built("fsdp1", 0, facts=facts), Built("fsdp2", 0))
    assert REMEDIES[name].change(case, REMEDIES[name].offers(case)[0]).finding.verdict == "unproved"


def test_a_remedy_does_not_replace_another_choice_of_the_users():
    assert REMEDIES["shard_grad_op"].offers(case_of(Built("fsdp1", 0, facts={"strategy": "HYBRID_SHARD"}))) == []
    for optim, offers in (("sgd", []), ("adamw_torch", [True])):
        case = case_of(Built("hugging_face", 0, facts={"optim": optim}), Built("optimizer", 0))
        assert REMEDIES["fused"].offers(case) == offers


def test_nccl_is_told_only_what_it_can_do():
    assert "Tree" not in REMEDIES["env.NCCL_ALGO"].offers(case_of(device="gpu"))
    sockets, apart = REMEDIES["env.NCCL_SOCKET_NTHREADS"], case_of(device="gpu", nodes=2)
    assert sockets.offers(case_of(device="gpu")) == []
    assert sockets.change(apart, "4").keys.keys() == {"env.NCCL_SOCKET_NTHREADS", "env.NCCL_NSOCKS_PERTHREAD"}


def test_every_remedy_that_tune_tries_states_its_condition():
    tried = [each for each in REMEDIES.values() if each.routes and each.changes in (None, "numerics", "batch")]
    assert [each.name for each in tried if not each.condition.only_if and each.condition is not ALWAYS] == []


class Net(torch.nn.Linear):
    pass


def test_a_model_under_bf16_can_still_be_copied_and_saved():
    (edit,) = REMEDIES["bf16"].change(case_of(Built("model", 0)), True).edits
    model = Net(2, 1, bias=False)
    exec(edit.code.replace("{model}", "model"), {"model": model, "torch": torch})
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    torch.nn.init.zeros_(twin.weight)
    assert (model(torch.ones(2)).dtype, twin(torch.ones(2)).item()) == (torch.bfloat16, 0)
