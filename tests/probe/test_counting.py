"""Loops that mislead a simple count. Each trains on a known number of samples in a step."""

import pytest

from orchestrator.spec.note import Note
from tests.notes import codes

TORCH = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
x = torch.randn(240, 16)
loader = DataLoader(TensorDataset(x), 6, shuffle=True)
def batches():
    while True:
        for batch in loader:
            yield batch[0]
model = nn.Linear(16, 16)
"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), 1e-4)\n"
TWO_VIEWS = "    def training_step(self, batch):\n        batch = [torch.cat([batch[0], -batch[0]])]\n"

LOOPS = {
    "two optimizers, real and fake batches": """
critic = nn.Linear(16, 1)
for_critic, for_model = torch.optim.SGD(critic.parameters(), 1e-5), torch.optim.SGD(model.parameters(), 1e-5)
for real in batches():
    critic.zero_grad()
    critic(real).mean().backward()
    fake = model(torch.randn(6, 16))
    (-critic(fake.detach()).mean()).backward()
    for_critic.step()
    model.zero_grad()
    critic(fake).mean().backward()
    for_model.step()
""",
    "no optimizer": """
for batch in batches():
    model(batch).square().mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 1e-4 * weight.grad
    model.zero_grad()
""",
    "a subclass of an optimizer": """
class Mine(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)
torch.optim.SGD(model.parameters())
optimizer = Mine(model.parameters(), 1e-4)
for batch in batches():
    optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
""",
    "two views and a teacher": OPTIMIZER
    + """
teacher = nn.Linear(16, 16).eval()
for batch in batches():
    with torch.no_grad():
        target = teacher(batch)
    optimizer.zero_grad(); (model(batch) + model(-batch) - target).square().mean().backward(); optimizer.step()
""",
    "a batch in chunks": OPTIMIZER
    + """
for batch in batches():
    optimizer.zero_grad()
    for chunk in batch.split(2):
        model(chunk).square().mean().backward()
    optimizer.step()
""",
    "validation that forgets no_grad": OPTIMIZER
    + """
for batch in batches():
    model.train(); optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
    model.eval(); model(x)
""",
    "a slow loader in a thread": OPTIMIZER
    + """
import queue, threading, time
loader = DataLoader(x, 6, collate_fn=lambda rows: time.sleep(0.005) or [torch.stack(rows)])
ahead = queue.Queue(4)
threading.Thread(target=lambda: [ahead.put(batch) for batch in batches()], daemon=True).start()
while True:
    optimizer.zero_grad(); model(ahead.get()).square().mean().backward(); optimizer.step()
""",
    "sequences first": """
model = nn.GRU(1, 4)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
for batch in batches():
    optimizer.zero_grad(); model(batch.T[..., None])[0].mean().backward(); optimizer.step()
""",
    "updates that a scaler skips": OPTIMIZER
    + """
scaler = torch.amp.GradScaler("cpu")
for number, batch in enumerate(batches()):
    optimizer.zero_grad()
    scaler.scale(model(batch).mean() * (float("inf") if number % 50 == 3 else 1)).backward()
    scaler.step(optimizer); scaler.update(1024.0)
""",
    "a list of images": """
class Detector(nn.Linear):
    def forward(self, images):
        return {"loss": sum(super(Detector, self).forward(image).mean() for image in images)}
model = Detector(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
for batch in batches():
    optimizer.zero_grad(); model(list(batch.view(6, 1, 4, 4)))["loss"].backward(); optimizer.step()
""",
    "a compiled model": OPTIMIZER
    + """
compiled = torch.compile(nn.Sequential(model, nn.ReLU()), backend="eager", fullgraph=True)
for batch in batches():
    optimizer.zero_grad(); compiled(batch).square().mean().backward(); optimizer.step()
""",
    "a sharded optimizer": """
from torch.distributed.optim import ZeroRedundancyOptimizer
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1e-4)
for batch in batches():
    optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
""",
    "an exchange by hand": OPTIMIZER
    + """
torch.distributed.init_process_group("gloo")
for weight in model.parameters():
    torch.distributed.broadcast(weight.data, 0)
for batch in batches():
    optimizer.zero_grad(); model(batch).square().mean().backward()
    for weight in model.parameters():
        torch.distributed.all_reduce(weight.grad)
    optimizer.step()
""",
    "FSDP": """
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
for batch in batches():
    optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
""",
}
PLAIN = TORCH + OPTIMIZER + "for batch in batches():\n    model(batch).mean().backward(); optimizer.step()\n"
UNSEEN = """
import torch
weight = torch.zeros(3, requires_grad=True)
optimizer = torch.optim.SGD([weight], 1e-4)
while True:
    (torch.randn(5, 3) @ weight).mean().backward(); optimizer.step()
"""


@pytest.mark.parametrize("loop", LOOPS)
def test_torch_loop(measure, loop):
    outcome = measure(source=TORCH + "torch.seed(); x.normal_()\n" + LOOPS[loop], workers=2, batch_per_worker=6)
    assert {step.samples for step in outcome.steps} == {6}
    assert not outcome.measured.warnings
    assert ("probe.estimates_ddp" in codes(outcome.measured.notes)) == ("init_process_group" not in LOOPS[loop])


def test_accumulation_with_loader_processes(measure):
    outcome = measure("ddp.py --batch-size 8 --accumulate 4 --loaders 1", batch_per_worker=8, grad_accumulation=4)
    assert {step.samples for step in outcome.steps} == {32}


def test_tokens(measure):
    outcome = measure(source=PLAIN, count="tokens", batch_per_worker=6)
    assert (outcome.measured.unit, outcome.measured.samples_per_step) == ("tokens", 6 * 16)


def test_a_count_that_disagrees_with_the_declared_batch_is_used_and_flagged(measure):
    measured = measure(source=PLAIN, batch_per_worker=32).measured
    assert measured.samples_per_step == 6
    assert Note("probe.not_as_declared", counted=6, declared=32) in measured.warnings


def test_count_declared_trusts_the_batch_keys(measure):
    measured = measure(source=PLAIN, batch_per_worker=32, count="declared").measured
    assert measured.samples_per_step == 32
    assert measured.warnings == ()


def test_samples_that_cannot_be_counted(sweep, measure):
    outcome = sweep(source=UNSEEN)
    assert outcome.status == "failed" and "count: declared" in outcome.error
    measured = measure(source=UNSEEN, batch_per_worker=5).measured
    assert measured.samples_per_step == 5 and "probe.uncounted" in codes(measured.warnings)


def test_the_script_may_mark_its_own_steps(measure):
    outcome = measure(source=UNSEEN + "    import orchestrator; orchestrator.step(samples=5)\n", workers=2)
    assert outcome.measured.samples_per_step == 10
    assert outcome.measured.warnings == ()


def test_precision_is_observed(measure):
    source = PLAIN.replace("for batch in batches():", "torch.autocast('cpu').__enter__()\nfor batch in batches():")
    assert measure(source=source).measured.precision == "bf16"


def test_precision_is_not_what_was_asked_for(measure):
    measured = measure(source=PLAIN, precision="bf16").measured
    assert measured.precision == "fp32"
    assert "trial.other_precision" in codes(measured.warnings)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lightnings_mixed_precision_is_seen_on_any_number_of_workers(measure, folder, workers):
    source = (folder / "lit.py").read_text().replace("devices=2", "precision='bf16-mixed'")
    assert measure("train.py 8", source, workers=workers).measured.precision == "bf16"


def test_a_process_group_with_no_exchange_is_not_counted_as_one(measure):
    measured = measure(source="import torch; torch.distributed.init_process_group('gloo')" + PLAIN, workers=2).measured
    assert "probe.gradients_not_synced" in codes(measured.warnings)


def test_ddp_that_never_synchronises_fails(sweep):
    source = (
        TORCH
        + OPTIMIZER
        + """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
torch.seed()
with model.no_sync():
    for batch in batches():
        optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
"""
    )
    outcome = sweep(source=source, workers=2)
    assert outcome.status == "failed" and "not synced" in outcome.error


KERAS = """
import keras, numpy as np, tensorflow as tf
x = np.random.rand(6, 16).astype("float32")
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(1)])
optimizer = keras.optimizers.SGD(1e-4)
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
"""
TF_LOOPS = {
    "train_on_batch": "model.compile(optimizer, 'mse')\nwhile True: model.train_on_batch(x, x[:, 0]); model(x[:5])",
    "eager": "for batch in tf.data.Dataset.from_tensors(x).repeat(): step(batch)",
    "XLA": "step = tf.function(step, jit_compile=True)\nwhile True: step(x)",
    "a loop in the graph": """
optimizer.build(model.trainable_variables)
@tf.function
def steps():
    for _ in tf.range(5):
        step(x)
while True: steps()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", TF_LOOPS)
def test_tensorflow_loop(measure, loop):
    measured = measure(source=KERAS + TF_LOOPS[loop], backend="tf-mirrored", batch_per_worker=6, explain=True).measured
    assert measured.samples_per_step == 6
    assert measured.warnings == ()


@pytest.mark.parametrize(
    ("backend", "loop"),
    [("tf-mirrored", "train_on_batch"), pytest.param("tf-multiworker", "XLA", marks=pytest.mark.slow)],
)
def test_tensorflow_with_no_strategy_gets_an_estimate(measure, backend, loop):
    """Its copies have unlike weights and data, so the trial's check of the weights passes only if they are averaged."""
    measured = measure(source=KERAS + TF_LOOPS[loop], backend=backend, workers=2).measured
    assert measured.samples_per_step == 12
    assert measured.backend is None
    assert "probe.estimates_mirrored" in codes(measured.notes)


def test_unseeded_ranks_draw_their_own_numbers(measure):
    source = """
import numpy, torch
print("DREW", numpy.random.rand(), torch.rand(1).item())
"""
    loop = "for batch in batches():\n    model(batch).mean().backward(); optimizer.step()"
    log = measure(source=source + TORCH + OPTIMIZER + loop, workers=2).log
    assert len({number for line in log.splitlines() if "DREW" in line for number in line.split()[1:]}) == 4


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lightning_counts_its_batch_on_any_number_of_workers(measure, folder, workers):
    two_views = (folder / "lit.py").read_text().replace("    def training_step(self, batch):\n", TWO_VIEWS)
    assert TWO_VIEWS in two_views
    assert measure("train.py 8", source=two_views, workers=workers).measured.samples_per_step == 8 * workers


@pytest.mark.parametrize("layout", ["jagged", "strided"])
def test_the_tokens_of_a_nested_tensor_are_its_sequences_lengths(measure, layout):
    loop = f"""
batch = torch.nested.nested_tensor([torch.randn(3, 16), torch.randn(7, 16)], layout=torch.{layout})
while True:
    sum(sequence.sum() for sequence in model(batch).unbind()).backward()
    optimizer.step()
"""
    assert measure(source=TORCH + OPTIMIZER + loop, count="tokens").measured.samples_per_step == 10


PAIRS = "optimizer.zero_grad(); model(torch.cat([batch, -batch])).square().mean().backward(); optimizer.step()\n"


def test_a_pair_is_one_sample_in_the_stored_batch(measure):
    measured = measure(source=TORCH + OPTIMIZER + "for batch in batches():\n    " + PAIRS).measured
    assert (measured.samples_per_step, measured.counted_batch, measured.warnings) == (6, 6, ())
    assert "probe.counted_by_sampler" in codes(measured.notes)


@pytest.mark.slow
@pytest.mark.parametrize("split", [False, True])
def test_ranks_count_pairs_alike_where_one_fetches_for_all(measure, split):
    loop = f"""
import accelerate
settings = accelerate.DataLoaderConfiguration(dispatch_batches=True, split_batches={split})
accelerator = accelerate.Accelerator(dataloader_config=settings)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in batches():
    """
    measured = measure(source=TORCH + OPTIMIZER + loop + PAIRS, workers=2).measured
    assert measured.samples_per_step == (6 if split else 12)


def test_a_count_that_the_loader_does_not_explain_is_flagged(measure):
    measured = measure(source=PLAIN.replace("TensorDataset(x), 6", "x.view(40, 6, 16), 1")).measured
    assert measured.samples_per_step == 6
    assert Note("probe.not_as_loaded", counted=6) in measured.warnings


def test_rollouts_are_timed_with_the_steps_that_learn_from_them(measure):
    loop = """
import time
while True:
    states = [torch.randn(6, 16)]
    for _ in range(4):
        with torch.no_grad():
            states.append(model(states[-1]).tanh())
        time.sleep(0.1)
    for state in states:
        optimizer.zero_grad(); model(state).square().mean().backward(); optimizer.step()
"""
    measured = measure(source=TORCH + OPTIMIZER + loop, workers=2, seconds=0.6).measured
    assert (measured.samples_per_step, measured.steps % 5) == (12, 0)
    assert 0.08 <= measured.step_time_s < 0.2
    assert "probe.generates" in codes(measured.notes)
    assert "probe.validation_left_out" not in codes(measured.notes)


@pytest.mark.parametrize("at_the_end", ["pass", "optimizer.step()"])
def test_batches_left_at_an_epochs_end_do_not_change_the_accumulation(measure, at_the_end):
    source = f"""
        import torch
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        while True:
            for index, batch in enumerate(torch.utils.data.DataLoader(torch.rand(44, 4), 2), 1):
                model(batch).mean().backward()
                if index % 4 == 0:
                    optimizer.step()
            {at_the_end}
        """
    found = measure(source=source).measured
    assert (found.counted_batch, found.counted_accumulation) == (2, 4)
