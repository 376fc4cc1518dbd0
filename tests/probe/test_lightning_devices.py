"""A Lightning script that computes with its own device count has the trial's, or the trial stops."""

import ast

import pytest

from orchestrator.hooks import call_source
from orchestrator.hooks.origins import CallSpan
from orchestrator.probe import lightning_devices

FABRIC = """
import argparse, lightning, torch
parser = argparse.ArgumentParser()
parser.add_argument("--{flag}", type=int, default=1)
count = parser.parse_args().{flag}
batch = 32 // count
fabric = lightning.Fabric(accelerator="cpu", devices=count)
fabric.launch()
model = torch.nn.Linear(4, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1e-4))
while True:
    fabric.backward(model(torch.rand(batch, 4)).mean())
    optimizer.step()
"""


def test_the_scripts_devices_flag_follows_the_workers(measure):
    assert measure(source=FABRIC.format(flag="devices"), workers=2).measured.samples_per_step == 32


@pytest.mark.slow
def test_another_flag_is_named_with_the_placeholder_that_mends_it(sweep, measure):
    outcome = sweep(source=FABRIC.format(flag="cards"), workers=2)
    assert outcome.status == "failed" and "train.py:6" in outcome.error and "`--cards {workers}`" in outcome.error
    assert measure("train.py --cards 2", workers=2).measured.samples_per_step == 32


@pytest.mark.parametrize(
    ("source", "computes"),
    [
        ("Trainer(devices=2)", False),
        ("print(args.gpus, f'{args.gpus}')\nTrainer(devices=args.gpus, max_epochs=args.epochs)", False),
        ("n = int(args.gpus)\nsize = int(text)\nTrainer('gpu' if n else 'cpu', devices=n)", False),
        ("Trainer(**config.trainer)", False),
        ("batch = 64 // args.gpus\nn = args.gpus\nTrainer(devices=n)", True),
        ("Trainer(devices=n, strategy='fsdp' if n > 1 else 'auto')", True),
        ("batch = 64 // config['trainer']['devices']\nTrainer(**config['trainer'])", True),
        ("n = torch.cuda.device_count()\nmain(n)\nTrainer(devices=n)", True),
    ],
)
def test_only_a_count_that_is_computed_with_matters(tmp_path, monkeypatch, source, computes):
    monkeypatch.setattr(call_source, "users_files", set)
    (tmp_path / "train.py").write_text(source)
    call = ast.parse(source).body[-1]
    span = CallSpan(str(tmp_path / "train.py"), call.lineno, call.end_lineno, call.end_col_offset)
    assert any(lightning_devices._uses_of_count(span)) == computes
