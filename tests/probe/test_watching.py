"""Real scripts with sleeps planted in known lines."""

import gzip
import json
import textwrap

import pytest

from orchestrator.profiling.task import ProfileTask
from orchestrator.runner.profiles import schedule_for
from orchestrator.spec.profile import Schedule
from orchestrator.tuning.tasks import SurveyTask
from tests.executors.test_local import local
from tests.notes import codes

SCHEDULE = Schedule(0.5, epoch_steps=12)
START = """
import io, os, time, torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

class Rows(Dataset):
    def __init__(self, count, seconds=0):
        self.count, self.seconds = count, seconds
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        time.sleep(self.seconds)  # decodes
        return torch.full((4,), float(index)).cumsum(0) / self.count

class Disk(io.BytesIO):
    def flush(self):
        time.sleep(0.4)

net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 1e-3)
"""


def script(text):
    return START + textwrap.dedent(text)


def costliest(result, kind):
    return max((site for site in result.sites if site.kind == kind), key=lambda site: site.time_s)


def test_a_million_step_epoch_is_priced_from_a_few_steps(measure):
    source = script("""
        def validate():
            net.eval()
            with torch.no_grad():
                for batch in DataLoader(Rows(2000), 2):
                    net(batch); time.sleep(0.05)
            net.train()

        for epoch in range(9):
            for batch in DataLoader(Rows(2_000_000), 2):
                net(batch).sum().backward(); time.sleep(0.02); optimizer.step()
            validate()
            torch.save(net.state_dict(), Disk())
    """)
    result = measure(source=source, task=ProfileTask(SCHEDULE))
    run = result.whole_run
    assert run.epoch_steps == 1_000_000 and run.watched_steps < 100
    assert run.validation_s * 1e6 == pytest.approx(1000 * 0.05, rel=0.25)
    assert run.checkpoint_s * 1e6 == pytest.approx(0.4, rel=0.25)


def test_one_epoch_of_slow_steps_is_enough(measure):
    source = script("""
        loader = DataLoader(Rows(2000), 2)
        for _, batch in zip(range(len(loader)), loader):
            net(batch).sum().backward(); time.sleep(0.05); optimizer.step()
    """)
    run = measure(source=source, task=ProfileTask(schedule_for(15, step_time_s=10, accumulation=1))).whole_run
    assert run.epoch_steps == 1000
    assert run.step_time_s == pytest.approx(0.05, rel=0.5)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_survey_tells_whether_the_script_compiles_its_model(measure, compiles):
    source = script(f"""
        model = torch.compile(net, backend="eager") if {compiles} else net
        while True:
            model(torch.rand(2, 4)).sum().backward(); optimizer.step()
    """)
    (setup,) = measure(source=source, task=SurveyTask(SCHEDULE)).survey.of("setup")
    assert setup.facts["compiles"] == compiles


def test_slow_loader_workers_are_blamed_at_their_own_line(measure):
    source = script("""
        for batch in DataLoader(Rows(10**6, 0.05), 2, num_workers=1):
            net(batch).sum().backward(); optimizer.step()
    """)
    site = costliest(measure(source=source, task=ProfileTask(SCHEDULE)), "input")
    assert "decodes" in site.code and site.time_s == pytest.approx(0.1, rel=0.3)


def test_collectives_are_counted_at_their_lines(measure):
    source = script("""
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(net)
        while True:
            for _ in range(3):
                model(torch.rand(2, 4)).sum().backward()
            for _ in range(5):
                dist.all_reduce(torch.zeros(10))
            optimizer.step()
    """)
    sites = measure(source=source, workers=2, task=ProfileTask(SCHEDULE)).sites
    found = {site.operation: (site.code.strip()[:5], site.calls, site.bytes) for site in sites if site.calls}
    assert found == {"DDP": ("model", 3, 3 * 5 * 4), "all_reduce": ("dist.", 5, 5 * 10 * 4)}


def test_an_epoch_is_as_long_as_its_steps_when_a_rank_loads_batches_that_it_does_not_train_on(measure):
    source = script("""
        for epoch in range(99):
            for index, batch in enumerate(DataLoader(Rows(3000), 1)):
                if index % 3 == 0:
                    net(batch).sum().backward(); time.sleep(0.01); optimizer.step()
    """)
    assert measure(source=source, task=ProfileTask(Schedule(0.5, epoch_steps=24))).whole_run.epoch_steps == 1000


def test_rare_short_work_is_a_pause_of_its_line_and_of_the_line_that_asks_for_it(measure):
    source = script("""
        def tidy():
            time.sleep(0.15)
        for step in range(10**6):
            net(torch.rand(2, 4)).sum().backward(); time.sleep(0.02); optimizer.step()
            if step % 8 == 0:
                tidy()
    """)
    sites = measure(source=source, task=ProfileTask(Schedule(1.5, epoch_steps=12))).sites
    assert {site.code.strip() for site in sites if site.kind == "pause"} >= {"time.sleep(0.15)", "tidy()"}


def test_the_shuffle_that_orders_an_epoch_is_told_from_other_shuffles(measure):
    source = script("""
        import random
        split = torch.randperm(100)
        for epoch in range(999):
            order = list(range(100)); random.Random(epoch).shuffle(order)
            for batch in DataLoader(Rows(100), 2, sampler=order):
                mixed = batch[torch.randperm(2)]
                net(mixed).sum().backward(); time.sleep(0.01); optimizer.step()
    """)
    [site] = [site for site in measure(source=source, task=ProfileTask(SCHEDULE)).sites if site.operation == "order"]
    assert "Random(epoch)" in site.code


def test_a_pause_is_kept_out_of_the_steady_figure(measure):
    source = script("""
        for step in range(10**6):
            net(torch.rand(2, 4)).sum().backward(); time.sleep(0.05 + 0.6 * (step % 12 == 11)); optimizer.step()
    """)
    measured = measure(source=source, seconds=0.7, explain=False).measured
    assert measured.step_time_s == pytest.approx(0.05, rel=0.25)
    assert "trial.pauses_left_out" in codes(measured.warnings)


TRAINERS = {
    "huggingface": """
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                time.sleep(0.05)
                return {"loss": super().forward(x).sum()}
        def collate(rows):
            return {"x": torch.stack(rows), "labels": torch.zeros(len(rows))}
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=2, per_device_eval_batch_size=2, eval_strategy="steps", eval_steps=500,
            save_strategy="no", report_to=[], use_cpu=True, remove_unused_columns=False,
        )
        Trainer(Model(4, 1), arguments, collate, Rows(200_000), Rows(200)).train()
    """,
    "lightning": """
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__(); self.net = net
            def training_step(self, batch):
                time.sleep(0.05)
                return self.net(batch).sum()
            validation_step = training_step
            def configure_optimizers(self):
                return optimizer
        trainer = lightning.Trainer(val_check_interval=500, enable_checkpointing=False, logger=False, max_epochs=9)
        trainer.fit(Model(), DataLoader(Rows(200_000), 2), DataLoader(Rows(200), 2))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_validation_is_priced_at_the_period_that_a_trainer_declares(measure, trainer):
    found = measure(source=script(TRAINERS[trainer]), task=ProfileTask(Schedule(2, 16)))
    run = found.whole_run
    assert "time.sleep(0.05)" in [site.code.strip() for site in found.sites if site.kind == "validation"]
    assert run.watched_steps < 500
    assert run.recurring_s == pytest.approx(100 * 0.05 / 500, rel=0.25)


@pytest.mark.slow
def test_keras_validation_is_spread_over_the_true_epoch(measure):
    source = """
        import time, keras, numpy as np
        class Slow(keras.callbacks.Callback):
            def on_train_batch_begin(self, *_, **__): time.sleep(0.05)
            on_test_batch_begin = on_train_batch_begin
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        x, y = np.random.rand(1000, 4), np.random.rand(1000, 1)
        model.fit(x, y, 2, epochs=9, validation_data=(x[:200], y[:200]), callbacks=[Slow()], verbose=0)
    """
    run = measure(source=source, backend="tf-mirrored", task=ProfileTask(Schedule(4, 16))).whole_run
    assert run.epoch_steps == 500
    assert run.validation_s == pytest.approx(100 * 0.05 / 500, rel=0.25)


@pytest.mark.slow
def test_a_job_that_scales_only_in_its_steps_is_told_so_with_the_line_and_a_trace(tmp_path):
    source = script("""
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(net)
        loader = DataLoader(rows := Rows(16), 2, sampler=DistributedSampler(rows))
        while True:
            for batch in loader:
                model(batch).sum().backward(); time.sleep(0.05); optimizer.step()
            if dist.get_rank() == 0:
                torch.save(net.state_dict(), Disk())
    """)
    (tmp_path / "train.py").write_text(source)
    flags = ["--workers=1,2", "--set=watch=4", "--set=repeats=2", "--trace", "--json", "--output", tmp_path / "out"]
    done = local("run", *flags, "--", tmp_path / "train.py")
    assert done.returncode == 0, done.stderr
    two = json.loads(done.stdout)["curves"][0]["points"][1]
    assert two["speedup"] > 1.6
    assert two["whole_run"]["speedup"] == pytest.approx((8 * 0.05 + 0.4) / (4 * 0.05 + 0.4), rel=0.12)
    assert (two["cause"], two["sites"][0]["code"]) == ("checkpoint", "torch.save(net.state_dict(), Disk())")
    (trace,) = tmp_path.glob("out/traces/*-2-workers.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert {names[event["pid"]] for event in events if "all_reduce" in event["name"]} == {"rank 0", "rank 1"}


def test_two_loaders_of_one_data_set_are_each_blamed_at_their_own_line(measure):
    source = script("""
        from torch.utils.data import SubsetRandomSampler
        rows = Rows(400)
        training = DataLoader(rows, 2, sampler=SubsetRandomSampler(range(300)))
        held_out = DataLoader(rows, 2, sampler=SubsetRandomSampler(range(300, 400)))
        for epoch in range(999):
            for batch in training:
                net(batch).sum().backward(); time.sleep(0.01); optimizer.step()
            with torch.no_grad():
                for batch in held_out:
                    net(batch); time.sleep(0.01)
    """)
    sites = measure(source=source, task=ProfileTask(SCHEDULE)).sites
    settings = {site.operation: site.code.partition(" =")[0] for site in sites if site.kind == "setting"}
    assert settings["validation"] == "held_out"
    assert settings["input"] == "training"
