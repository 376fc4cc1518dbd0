"""Unedited scripts of each common kind, on one and two workers."""

import pytest

from tests.notes import codes

slow = pytest.mark.slow
ALL_WINDOWS = {"train", "replay", "apart_replay", "solo", "apart"}


def windows(outcome):
    return {row.window for row in outcome.diagnostics}


def assert_counted(outcome, samples_per_process, workers, processes=None):
    assert {step.samples for step in outcome.steps} == {samples_per_process}
    assert outcome.measured.samples_per_step == samples_per_process * (processes or workers)
    assert_no_doubt(outcome)


def assert_no_doubt(outcome):
    """On a busy machine, an epoch's checkpoint or its new iterator can take long enough to be a true pause."""
    assert set(codes(outcome.measured.warnings)) <= {"trial.pauses_left_out"}


@pytest.mark.parametrize("workers", [1, 2])
def test_plain_ddp(measure, workers):
    outcome = measure("ddp.py --batch-size 8", workers=workers, batch_per_worker=8, explain=True)
    assert_counted(outcome, 8, workers)
    assert outcome.measured.parameters == 16 * 32 + 32 + 32 + 1 + 1
    assert {"probe.estimates_ddp", "probe.estimates_mirrored"}.isdisjoint(codes(outcome.measured.notes))
    assert windows(outcome) == (ALL_WINDOWS if workers > 1 else {"train", "replay"})


@pytest.mark.parametrize("workers", [1, 2])
def test_single_process_pytorch(measure, workers):
    """Its copies have unlike weights and data, so the trial's check of the weights passes only if they are averaged."""
    outcome = measure("single.py --batch-size 8", workers=workers, batch_per_worker=8, explain=True)
    assert_counted(outcome, 8, workers)
    assert ("probe.estimates_ddp" in codes(outcome.measured.notes)) == (workers > 1)
    assert windows(outcome) == (ALL_WINDOWS if workers > 1 else {"train", "replay"})


@slow
@pytest.mark.parametrize("workers", [1, 2])
def test_hugging_face_trainer(measure, workers):
    outcome = measure("hf_trainer.py 4", workers=workers, batch_per_worker=4, grad_accumulation=2, explain=True)
    assert_counted(outcome, 8, workers)
    assert "eval_loss" in outcome.log
    assert outcome.measured.tokens_per_s == pytest.approx(12 * outcome.measured.samples_per_s)
    assert codes(outcome.measured.notes) == ["probe.validation_left_out"]
    assert windows(outcome) == (ALL_WINDOWS if workers > 1 else {"train", "replay"})


@pytest.mark.parametrize("workers", [pytest.param(1, marks=slow), 2])
def test_accelerate(measure, workers):
    outcome = measure("accelerated.py 8", workers=workers, batch_per_worker=8, grad_accumulation=2)
    assert_counted(outcome, 16, workers)
    assert not outcome.measured.notes


@slow
@pytest.mark.parametrize("workers", [1, 2])
def test_lightning(measure, workers):
    outcome = measure("lit.py 8", workers=workers, batch_per_worker=8, explain=True)
    assert_counted(outcome, 8, workers)
    [settings] = [note for note in outcome.measured.notes if note.code == "probe.lightning_set"]
    assert settings["devices"] == workers
    assert settings["nodes"] == 1
    assert {"probe.estimates_ddp", "probe.estimates_mirrored"}.isdisjoint(codes(outcome.measured.notes))
    assert windows(outcome) == (ALL_WINDOWS if workers > 1 else {"train", "replay"})


@pytest.mark.parametrize("workers", [pytest.param(1, marks=slow), 2])
def test_keras_fit_under_mirrored(measure, workers):
    settings = {"backend": "tf-mirrored", "workers": workers, "batch_per_worker": 8, "explain": True}
    outcome = measure("keras_fit.py --batch-size 8", **settings)
    assert_counted(outcome, 8 * workers, workers, processes=1)
    assert outcome.measured.parameters == 16 * 32 + 32 + 32 + 1
    assert windows(outcome) == {"train", "replay"}


@slow
def test_keras_keeps_its_weights_in_view_when_it_saves_after_each_step(measure):
    outcome = measure("keras_fit.py --batch-size 256", backend="tf-mirrored", workers=2, batch_per_worker=256)
    assert outcome.measured.parameters == 16 * 32 + 32 + 32 + 1
    assert "probe.no_gradients" not in codes(outcome.measured.warnings)


@slow
def test_keras_with_several_steps_in_one_call(measure):
    outcome = measure("keras_fit.py --batch-size 8 --steps-per-execution 4", backend="tf-mirrored", batch_per_worker=8)
    assert outcome.measured.samples_per_step == 8
    assert outcome.measured.data_wait_s is None  # Its batches are fetched inside the graph.
    assert_no_doubt(outcome)


@pytest.mark.parametrize("workers", [pytest.param(1, marks=slow), 2])
def test_custom_loop_under_multiworker(measure, workers):
    outcome = measure("tf_multiworker.py 8", backend="tf-multiworker", workers=workers, batch_per_worker=8)
    assert_counted(outcome, 8, workers)


@slow
def test_legacy_keras_fit_under_multiworker(measure):
    source = """
        import numpy as np, tensorflow as tf
        from tensorflow.keras import layers
        with tf.distribute.MultiWorkerMirroredStrategy().scope():
            model = tf.keras.Sequential([layers.Dense(1)])
            model.compile("sgd", "mse")
        x = np.random.rand(64, 4).astype("float32")
        model.fit(x, x[:, 0], batch_size=16, epochs=10**6, validation_data=(x[:6], x[:6, 0]), verbose=0)
    """
    settings = {"backend": "tf-multiworker", "workers": 2, "batch_per_worker": 8, "env": {"TF_USE_LEGACY_KERAS": "1"}}
    assert_counted(measure(source=source, **settings), 8, 2)


def test_accelerates_one_worker_does_not_pay_for_ddp(measure, folder):
    no_ddp = "import torch\ntorch.nn.parallel.DistributedDataParallel.forward = None\n"
    outcome = measure("train.py 8", start="ranks", source=no_ddp + (folder / "accelerated.py").read_text())
    assert outcome.measured.samples_per_step == 16


def test_a_script_with_collectives_of_its_own_is_explained_too(measure):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        from torch.distributed.nn.functional import all_gather
        first = dist.get_rank() == 0
        for batch in torch.utils.data.DataLoader(torch.rand(10**6, 4), 2):
            torch.cat(all_gather(model(batch))).mean().backward(); optimizer.step()
            dist.gather(torch.ones(1), [torch.zeros(1), torch.zeros(1)] if first else None)
            dist.gather_object("done", [None, None] if first else None)
            dist.all_to_all_single(torch.zeros(2), torch.ones(2))
            dist.all_gather(tensor_list=[torch.zeros(1), torch.zeros(1)], tensor=torch.ones(1))
        """
    assert {"solo", "apart"} <= {row.window for row in measure(source=source, workers=2, explain=True).diagnostics}


@pytest.mark.parametrize(
    "exchange",
    [
        "dist.send(torch.ones(1), 1) if dist.get_rank() == 0 else dist.recv(torch.zeros(1), 0)",
        "[work.wait() for work in dist.batch_isend_irecv([dist.P2POp(op, torch.ones(1), other) for op in ring])]",
    ],
)
def test_ranks_that_send_to_each_other_are_never_parted(measure, exchange):
    source = f"""
        import itertools, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        other, ring = 1 - dist.get_rank(), (dist.isend, dist.irecv)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        loader = torch.utils.data.DataLoader(torch.rand(4096, 4), 2)
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            model(batch).mean().backward(); optimizer.step()
            {exchange}
        """
    assert {row.window for row in measure(source=source, workers=2, explain=True).diagnostics} == {"train", "replay"}
