"""Scripts that sleep, so that the right throughput and the right cause are known."""

import pytest

from tests.notes import codes

KERAS = """
import time, keras, numpy as np, tensorflow as tf
x = np.random.rand(40, 16).astype("float32")
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
naps = keras.callbacks.LambdaCallback(
    on_train_batch_begin=lambda batch, logs: time.sleep(1.5), on_test_batch_begin=lambda batch, logs: time.sleep(5)
)
model.fit(x, x[:, 0], batch_size=8, epochs=1000, validation_data=(x[:8], x[:8, 0]), callbacks=[naps], verbose=0)
"""


@pytest.mark.parametrize(
    ("flags", "workers"),
    [
        pytest.param("--step-s 0.2", 1, marks=pytest.mark.slow),
        ("--step-s 0.2 --samples 48 --validation-s 0.4", 2),  # epochs of 3 steps; rank 1 waits while rank 0 validates
        pytest.param("--batch-s 0.2 --loaders 1", 2, marks=pytest.mark.slow),
    ],
)
def test_throughput_of_a_sleeping_script(measure, flags, workers):
    measured = measure(f"ddp.py --batch-size 8 {flags}", workers=workers, seconds=1.2).measured
    assert measured.samples_per_s == pytest.approx(8 * workers / 0.2, rel=0.1)


@pytest.mark.slow
def test_throughput_of_a_sleeping_keras_script_that_validates(measure):
    measured = measure(source=KERAS, backend="tf-mirrored", seconds=9).measured
    assert measured.samples_per_s == pytest.approx(8 / 1.5, rel=0.1)  # With validation it would be 3.2.


def test_a_script_that_ends_before_the_window_is_timed_from_its_last_steps(measure):
    measured = measure("ddp.py --batch-size 8 --samples 256 --epochs 1 --step-s 0.02", workers=2, seconds=60).measured
    assert measured.samples_per_step == 16 and measured.step_time_s >= 0.02
    assert "trial.window_cut_short" in codes(measured.warnings)


def test_a_script_that_ends_while_being_explained_says_so(measure):
    outcome = measure("ddp.py --batch-size 8 --samples 176 --epochs 1", workers=2, steps=5, explain=True)
    assert codes(outcome.measured.notes) == ["probe.ended_before_explained"]
