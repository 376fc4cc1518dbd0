"""Real scripts' settings are found at their places, and an experiment really puts them back."""

import os
import textwrap

import pytest

from orchestrator.node.combine import combine
from orchestrator.profiling.task import ProfileTask
from orchestrator.spec.launch import UNSET
from orchestrator.spec.profile import Schedule
from orchestrator.tuning.experiments import evidence
from orchestrator.tuning.experiments.task import ExperimentTask
from tests.trials import make_trial
from tests.tuning.test_in_ranks import surveyed  # noqa: F401

PLAIN = """\
import os, sys, torch, torch.distributed as dist
from torch import nn
os.environ["TORCH_CPP_DEBUG"] = "1"
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.autograd.set_detect_anomaly(True)
dist.init_process_group("gloo")
net = nn.Sequential(nn.Linear(4, 1))
net[0].spare = nn.Linear(9, 9)
model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
data = torch.utils.data.DataLoader(torch.randn(64, 4), 4, shuffle=True, num_workers=1, persistent_workers=True)
opt = torch.optim.SGD(
    model.parameters(), lr=0.1, momentum=0.9,
    nesterov=True,
)
for epoch in range(100_000):
    for i, x in enumerate(data):
        opt.zero_grad()
        model(x).square().mean().backward()
        opt.step()
        if (epoch, i) == (0, 1):
            print("SEEN", os.environ.get("TORCH_CPP_DEBUG"), len(os.sched_getaffinity(0)), torch.is_anomaly_enabled(),
                  net[0].spare.weight.requires_grad, model.find_unused_parameters, data.num_workers)
"""


@pytest.fixture
def script(node, tmp_path):
    """Write the files, and return a function that runs a task on `train.py`."""

    def write(source, *words, workers=1, **files):
        for name, text in {"train.py": source, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))

        def run(task, **settings):
            node.code_dir = tmp_path
            trial = make_trial(
                task, words=(*settings.pop("before", ()), "train.py", *words), workers=workers, **settings
            )
            result = combine(trial, node.run_alone(trial.with_resources(timeout_s=120)))
            assert result.status == "ok", f"{result.error}\n{result.log}"
            return result

        return run

    return write


def found(run, **settings):
    return {each.name: each for each in run(ProfileTask(Schedule(0.1, 8)), **settings).settings.settings}


def without(run, *resets, **settings):
    return run(ExperimentTask(seconds=0.05, resets=tuple(setting.key for setting in resets)), **settings)


def places(settings):
    return {
        name: setting.where.flag or f"{setting.where.file}:{setting.where.line}" for name, setting in settings.items()
    }


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core cannot be narrowed")
@pytest.mark.slow
def test_a_plain_loops_settings_are_found_and_reset_and_a_change_of_training_shows(script):
    run = script(PLAIN, workers=2)
    settings = found(run)
    lines = {"TORCH_CPP_DEBUG": 3, "affinity": 4, "detect_anomaly": 5, "requires_grad": 8, "find_unused_parameters": 9}
    lines |= {"num_workers": 10, "persistent_workers": 10, "nesterov": 13}
    assert places(settings) == {name: f"train.py:{line}" for name, line in lines.items()}
    assert [name for name, setting in settings.items() if setting.debugging] == ["detect_anomaly", "TORCH_CPP_DEBUG"]
    assert (settings["requires_grad"].facts["part"], settings["requires_grad"].facts["parameters"]) == ("0.spare", 90)

    unchanged = without(run)
    assert "SEEN 1 1 True True True 1" in unchanged.log
    harmless = ("TORCH_CPP_DEBUG", "affinity", "detect_anomaly", "requires_grad", "num_workers")
    reset = without(run, *map(settings.get, harmless))
    assert f"SEEN None {len(os.sched_getaffinity(0))} False False False 0" in reset.log
    assert evidence.trains_the_same(vars(reset.measured), vars(unchanged.measured))
    assert not evidence.trains_the_same(vars(without(run, settings["nesterov"]).measured), vars(unchanged.measured))


def test_variables_that_the_script_sets_are_found_and_kept_unset_and_a_switch_has_its_full_name(script):
    source = """\
        import os, tracemalloc, torch
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        os.environ.setdefault("TOY_PURE_PYTHON", "1")
        os.environ["TOY_OFFLINE"] = "1"
        print("SEEN", os.environ.get("CUDA_LAUNCH_BLOCKING"), os.environ.get("TOY_PURE_PYTHON"))
        net = torch.nn.Linear(4, 1)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        tracemalloc.start()
        while True:
            net(torch.randn(4, 4)).sum().backward()
            opt.step()
    """
    run = script(source)
    settings = found(run)
    lines = {"CUDA_LAUNCH_BLOCKING": 2, "TOY_PURE_PYTHON": 3, "tracemalloc": 8}
    assert places(settings) == {name: f"train.py:{line}" for name, line in lines.items()}
    assert settings["tracemalloc"].text == "tracemalloc.start()"
    assert "SEEN None None" in without(run, *settings.values()).log


TOY_TRAINER = """\
    import dataclasses, torch

    @dataclasses.dataclass
    class Config:
        audit: bool = False
        level: int = 0

    class Runner:
        def __init__(self, config, double_check=False):
            self.config, self._double_check = config, double_check

        def fit(self, loud=False):
            print("SEEN", self.config.audit, self._double_check, loud)
            net = torch.nn.Linear(4, 1)
            opt = torch.optim.SGD(net.parameters(), lr=0.1)
            while True:
                net(torch.randn(4, 4)).sum().backward()
                opt.step()
"""


def test_an_unknown_librarys_arguments_are_found_in_a_config_a_flag_and_a_line(script):
    source = """\
        import json, sys
        sys.path.append("site-packages")
        import toy
        runner = toy.Runner(toy.Config(**json.load(open("conf.json"))), double_check="--double-check" in sys.argv)
        runner.fit(loud=True)
    """
    files = {"site-packages/toy.py": TOY_TRAINER, "conf.json": '{\n"level": 0,\n"audit": true\n}'}
    run = script(source, "--double-check", **files)
    settings = found(run)
    assert places(settings) == {"audit": "conf.json:3", "double_check": "--double-check", "loud": "train.py:5"}
    assert "SEEN False False False" in without(run, *settings.values()).log


@pytest.mark.slow
def test_a_variable_on_the_line_is_gone_before_the_framework_is_imported(script):
    source = """\
        import torch
        print("SEEN", torch.distributed.get_debug_level().name)
        net = torch.nn.Linear(4, 1)
        while True:
            net(torch.randn(4, 4)).sum().backward()
    """
    run, line = script(source), ["TORCH_DISTRIBUTED_DEBUG=DETAIL", "python"]
    [variable] = found(run, before=line).values()
    assert (variable.text, variable.where.file) == (line[0], None)
    assert "SEEN OFF" in without(run, variable, before=line, env={variable.name: UNSET}).log


@pytest.mark.slow
def test_hugging_faces_arguments_are_found_on_the_command_line(script):
    source = """\
        import torch, transformers as T
        [args] = T.HfArgumentParser(T.TrainingArguments).parse_args_into_dataclasses()
        print("SEEN", args.logging_steps)
        config = T.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
        data = [{"input_ids": torch.randint(9, (4,)), "labels": i % 2} for i in range(256)]
        T.Trainer(T.BertForSequenceClassification(config), args, train_dataset=data).train()
    """
    flags = "--output_dir=out --logging_steps 1 --learning_rate 0.01 --num_train_epochs 99 --save_strategy no"
    run = script(source, *flags.split())
    settings = found(run)
    assert places(settings) == {"logging_steps": "--logging_steps", "save_strategy": "--save_strategy"}
    reset = without(run, settings["logging_steps"])
    assert "SEEN 500" in reset.log
    assert evidence.trains_the_same(vars(reset.measured), vars(without(run).measured))


@pytest.mark.slow
def test_keras_run_eagerly_is_a_suspect_and_trains_the_same_compiled(script):
    source = """\
        import keras, numpy as np
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        print("SEEN", model.run_eagerly)
        model.fit(np.random.rand(256, 4), np.random.rand(256), batch_size=4, epochs=9999, verbose=0)
    """
    run, keras = script(source), {"backend": "tf-mirrored"}
    settings = found(run, **keras)
    assert places(settings) == {"run_eagerly": "train.py:3", "verbose": "train.py:5"}
    assert settings["run_eagerly"].suspicion == 1
    reset = without(run, settings["run_eagerly"], **keras)
    assert "SEEN False" in reset.log
    assert evidence.trains_the_same(vars(reset.measured), vars(without(run, **keras).measured))


LOOP = """\
import torch
net = torch.nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.01, foreach=False)
{before}
for _ in range(10**6):
    {around}
        net(torch.randn(4, 4)).sum().backward()
    opt.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "around", "changed"),
    [
        ("torch.autograd.set_detect_anomaly(True)", "if True:", ["-torch.autograd.set_detect_anomaly(True)"]),
        (
            "",
            "with torch.autograd.detect_anomaly():",
            ["+import contextlib", "-    with torch.autograd.detect_anomaly():", "+    with contextlib.nullcontext():"],
        ),
    ],
)
def test_tune_patches_a_debugging_switch_out_and_only_suggests_another_setting(surveyed, before, around, changed):  # noqa: F811
    bench = surveyed(LOOP.format(before=before, around=around), workers=1)
    proved = {each.name: each.proved for each in bench.space.dimensions if bench.space.setting(each.name)}
    assert proved == {"detect_anomaly": True, "foreach": False}
    diff = bench.patch({"detect_anomaly": False, "foreach": None}).diff.decode().splitlines()
    assert [line for line in diff[2:] if line.startswith(("+", "-"))] == changed
