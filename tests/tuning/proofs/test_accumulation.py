"""Which accumulating loops may skip the sync, and on which turns they must not."""

import textwrap

import pytest

PASSES = "loss = model(x).sum()\nloss.backward()\n"
STEP = "if (i + 1) % 4 == 0:\n    opt.step()\n    opt.zero_grad()\n"
LAST = "(i + 1) % 4 == 0"
LAST_OR_FINAL = f"{LAST} or i + 1 == len(loader)"


def script(body=PASSES + STEP, after="", before="", over="i, x in enumerate(loader)", layer="nn.Tanh()", ddp=""):
    return f"""
net = nn.Sequential(nn.Linear(4, 4), {layer})
model = DDP(net, {ddp})
opt = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(torch.rand(64, 4), 2)
n, kept = 0, []
{before}
for epoch in range(100):
    for {over}:
{textwrap.indent(body, " " * 8)}
{textwrap.indent(after, " " * 4)}
"""


CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 1)\n"
OPTIONAL = "with model.no_sync() if skip and i % 4 < 3 else contextlib.nullcontext():\n    model(x).sum().backward()\n"
SAFE = {
    "a counter": (LAST, {}),
    "a counter that goes on": ("(n + 1) % 4 == 0", {"body": PASSES + "n += 1\nif n % 4 == 0:\n    opt.step()"}),
    "a named test": ("i % 4 == 3", {"body": PASSES + "last = i % 4 == 3\nif last:\n    opt.step()"}),
    "a continue": ("not (i + 1) % 4", {"body": PASSES + "if (i + 1) % 4:\n    continue\n" + CLIP + "opt.step()"}),
    "clipping with the step": (LAST, {"body": PASSES + STEP.replace("opt.step", CLIP + "    opt.step")}),
    "a scaler and a schedule": (
        LAST,
        {
            "before": "scaler = torch.amp.GradScaler('cpu')\nschedule = torch.optim.lr_scheduler.StepLR(opt, 9)",
            "body": "with torch.autocast('cpu'):\n    loss = model(x).sum()\nscaler.scale(loss).backward()\n"
            "print(loss.item(), opt.param_groups[0]['lr'])\n"
            "if (i + 1) % 4 == 0:\n    scaler.unscale_(opt)\n    scaler.step(opt)\n    scaler.update()",
            "after": "schedule.step()\nmodel.eval()\ntorch.save(model.state_dict(), 'a.pt')\nmodel.train()",
        },
    ),
    "a helper for the loss": (
        LAST,
        {
            "before": "def loss_of(model, x):\n    return model(x).sum()",
            "body": "loss_of(model, x).backward()\n" + STEP,
        },
    ),
    "its own no_sync, switched off": (LAST, {"before": "skip = False", "body": OPTIONAL + STEP}),
    "a constant buffer": (LAST, {"before": "net.register_buffer('mask', torch.ones(1))"}),
    "a step on the leftover": (LAST_OR_FINAL, {"after": "if (i + 1) % 4:\n    opt.step()"}),
    "a helper's step on the leftover": (
        LAST_OR_FINAL,
        {"before": "def flush(o):\n    o.step()", "after": "flush(opt)"},
    ),
    "a second loop": (LAST_OR_FINAL, {"after": "for x in kept:\n    model(x).sum().backward()"}),
    "an inner loop": (
        "k + 1 == 3",
        {"over": "k in range(3)", "body": "model(torch.ones(4)).sum().backward()", "after": "opt.step()"},
    ),
}

UNSAFE = {
    "clipping on every turn": {"body": PASSES + CLIP + STEP},
    "clipping late in the run": {"body": PASSES + "if epoch > 50:\n    " + CLIP + STEP},
    "logging a gradient": {"body": PASSES + "kept.append(net[0].weight.grad.norm())\n" + STEP},
    "a helper that reads gradients": {
        "before": "def norm(m):\n    return sum(p.grad.norm() for p in m.parameters())",
        "body": PASSES + "norm(model)\n" + STEP,
    },
    "a library that gets the model": {
        "before": "import unittest.mock\nwatcher = unittest.mock.Mock()",
        "body": PASSES + "watcher.observe(model)\n" + STEP,
    },
    "a second step": {"body": PASSES + STEP + "if i == 999:\n    opt.step()"},
    "a step in the else": {"body": PASSES + STEP + "elif i == 999:\n    opt.step()"},
    "a second step of a scheduled optimizer": {
        "before": "torch.optim.lr_scheduler.StepLR(opt, 9)",
        "body": PASSES + STEP + "if i == 999:\n    opt.step()",
    },
    "a second optimizer": {
        "before": "fine = torch.optim.SGD(net.parameters())",
        "body": PASSES + STEP + "if i == 999:\n    fine.step()",
    },
    "a leftover after an exception": {
        "before": "class Over(Exception): pass",
        "body": PASSES + STEP + "if i > 999:\n    raise Over",
        "after": "opt.step()",
    },
    "clipping a list of weights": {
        "before": "weights = list(net.parameters())",
        "body": PASSES + "nn.utils.clip_grad_value_(weights, 1)\n" + STEP,
    },
    "its own no_sync, switched on later": {
        "before": "skip = False",
        "body": OPTIONAL + STEP,
        "after": "skip = epoch > 50",
    },
    "a bound step": {"before": "update = opt.step", "body": PASSES + STEP + "if i == 999:\n    update()"},
    "a hook": {
        "before": "net[0].weight.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(-1, 1) is None or None)"
    },
    "a leftover after a break": {"body": PASSES + STEP + "if i > 999:\n    break", "after": "opt.step()"},
    "a leftover after a skipped batch": {
        "body": "if x.sum() < 0:\n    continue\n" + PASSES + STEP,
        "after": "opt.step()",
    },
    "a leftover of a stream": {"over": "i, x in enumerate(iter(loader))", "after": "opt.step()"},
    "a backward pass that may be skipped": {
        "body": "loss = model(x).sum()\nif loss < 99:\n    loss.backward()\n" + STEP
    },
    "a second backward pass": {"body": PASSES + "if epoch > 50:\n    model(x).mean().backward()\n" + STEP},
    "two forward passes": {"body": "a = model(x)\nb = model(x + 1)\n(a - b).sum().backward()\n" + STEP},
    "a test on the loss": {"body": PASSES + "if i % 4 == 3 and loss.item() < 1e9:\n    opt.step()"},
    "a test on a list that grows": {"body": PASSES + "kept.append(1)\nif len(kept) % 4 == 0:\n    opt.step()"},
    "a counter that a helper moves": {
        "before": "def count():\n    global n\n    n += 1",
        "body": PASSES + "count()\nif n % 4 == 0:\n    opt.step()",
    },
    "a counter that may move": {"body": PASSES + "if x.any():\n    n += 1\nif n % 4 == 0:\n    opt.step()"},
    "batch normalisation": {"layer": "nn.BatchNorm1d(4)"},
    "unused parameters": {"ddp": "find_unused_parameters=True"},
    "a communication hook": {"before": "if n:\n    model.register_comm_hook(None, print)"},
}


@pytest.mark.parametrize(("when", "parts"), SAFE.values(), ids=SAFE)
def test_gradients_are_synced_before_each_reader(survey, when, parts):
    (loop,) = survey(script(**parts)).built("accumulation")
    assert (loop.findings["synced_reads"].why, loop.facts.get("sync_when")) == ("", when)


@pytest.mark.parametrize("parts", UNSAFE.values(), ids=UNSAFE)
def test_a_loop_that_may_read_unsynced_gradients_is_not_proved(finding, parts):
    assert finding("no_sync", script(**parts)).verdict == "unproved"


@pytest.mark.parametrize(("after", "when"), [("pass", "i % 4 == 3"), ("opt.step()", None)])
def test_a_loop_in_a_function_is_read_with_its_callers(survey, after, when):
    source = f"""
        def one_epoch(model, batches, opt):
            for i, x in enumerate(batches):
                model(x).sum().backward()
                if i % 4 == 3:
                    opt.step()
        model = DDP(nn.Linear(4, 4))
        opt = torch.optim.SGD(model.parameters())
        while True:
            one_epoch(model, iter(torch.rand(16, 4)), opt)
            {after}
    """
    assert survey(source).built("accumulation")[0].facts.get("sync_when") == when
