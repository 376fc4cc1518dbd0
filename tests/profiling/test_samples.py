"""What one stack is taken for."""

import time
from pathlib import Path

import pytest

from orchestrator.hooks import events
from orchestrator.profiling.samples import BusyClock, SampleReader
from orchestrator.trial.frames import PACKAGE, current_stack


def function_in(file, source, name="run"):
    names = {}
    exec(compile(source, file, "exec"), names)
    return names[name]


def passing_on(file, name="run"):
    return function_in(file, f"def {name}(then): return then()", name)


@pytest.fixture
def reader(monkeypatch):
    monkeypatch.setattr(events, "_listeners", {})
    return SampleReader(Path(__file__).parent)


def sample(reader):
    return reader.read(list(current_stack())[2:], 0.004)


def train(reader):
    events.emit(events.TrainingPass(0))
    events.emit(events.BackwardBegan())
    events.emit(events.TrainingPass(0))
    reader.step_ended()


def test_a_line_that_only_starts_a_librarys_loop_gives_way_to_the_librarys_own(reader):
    fit = function_in(
        "/env/site-packages/trainer/loop.py",
        "import sys\n"
        "from orchestrator.hooks import events\n"
        "from orchestrator.trial.frames import outward\n"
        "def run(reader):\n"
        "    events.emit(events.TrainingPass(0))\n"
        "    reader.step_ended()\n"
        "    return reader.read(list(outward(sys._getframe())), 0.004)\n",
    )
    found = fit(reader)
    assert found.lines == ((("/env/site-packages/trainer/loop.py", 7), "compute"),)
    assert found.path[-1] == ("run", "trainer/loop.py", 7, True)
    assert (found.path[-2].file, found.path[-2].library) == ("test_samples.py", False)


def test_a_library_that_the_users_own_loop_calls_is_charged_to_the_users_line(reader):
    update = function_in("/env/site-packages/wrapper/optimizer.py", "def run(reader): reader.step_ended()")
    events.emit(events.TrainingPass(0))
    update(reader)
    [((file, _), _)] = passing_on("/env/site-packages/wrapper/log.py")(lambda: sample(reader)).lines
    assert file == __file__


def test_the_probes_own_all_reduce_is_no_line_of_the_users(reader):
    source = "class GradientSync:\n    def _gradients_ready(then): return then()"
    sync = function_in(f"{PACKAGE}/probe/torch/gradient_sync.py", source, "GradientSync")
    found = sync._gradients_ready(lambda: sample(reader))
    assert (found.lines, found.phase) == (((("", 0), "sync"),), "sync")


def test_code_is_forward_between_a_forward_pass_and_the_backward_pass_and_overhead_elsewhere(reader):
    assert sample(reader).phase == "forward"  # No pass has been announced, so it may be the model.
    train(reader)
    assert (sample(reader).phase, sample(reader).stage) == ("other", "overhead")
    events.emit(events.TrainingPass(0))
    assert (sample(reader).phase, sample(reader).stage) == ("forward", None)


@pytest.mark.parametrize(
    ("outer", "inner", "phase"),
    [
        (("torch/optim/adam.py", "step"), ("lightning/module.py", "training_step"), "forward"),
        (("torch/autograd/__init__.py", "backward"), ("transformers/llama.py", "forward"), "backward"),
        (("transformers/generation.py", "generate"), ("transformers/llama.py", "forward"), "generation"),
        (("torch/utils/data/dataloader.py", "next"), ("torchvision/transforms.py", "forward"), "data"),
        (("transformers/llama.py", "forward"), ("torch/distributed/distributed_c10d.py", "all_reduce"), "sync"),
        (("lightning/module.py", "training_step"), ("torchmetrics/metric.py", "forward"), "other"),
    ],
)
def test_the_phase_of_a_stack_that_shows_two(reader, outer, inner, phase):
    first, second = (passing_on(f"/env/site-packages/{file}", name) for file, name in (outer, inner))
    assert first(lambda: second(lambda: sample(reader))).phase == phase


def test_a_sleeping_thread_is_not_busy_and_a_computing_one_is():
    clock = BusyClock()
    time.sleep(0.05)
    assert clock.lap_s(with_queue=False) < 0.02
    until = time.thread_time() + 0.05
    while time.thread_time() < until:
        pass
    assert clock.lap_s(with_queue=False) >= 0.05
