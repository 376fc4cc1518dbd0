"""What the probe does about a script's GPU, with stand-ins for one."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from orchestrator.hooks.torch.autograd import precision
from tests.probe.test_counting import KERAS, PLAIN

BEHIND = """
import time, torch
from orchestrator import job
from orchestrator.frameworks.clocks import QueueClock
class Device(QueueClock):
    free_at, seen = 0, []
    def stamp(self, fetching): return max(time.perf_counter(), self.free_at)
    def elapsed_s(self, start, end): return end - start
    def synchronize(self): time.sleep(max(0, self.free_at - time.perf_counter()))
    def reset_peak_memory(self): self.seen.clear()
    def peak_memory_bytes(self): return max(self.seen)
device = job.step_listeners[0].__self__.stopwatch.device = Device()
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
loader = torch.utils.data.DataLoader(torch.rand(999, 4), collate_fn=lambda rows: time.sleep(0.03) or torch.stack(rows))
for step, batch in enumerate(loader):
    model(batch).mean().backward()
    device.free_at = device.stamp(False) + 0.1
    device.seen.append(5 if step else 900)
    optimizer.step()
    AFTER
"""
COUNTS_READS = """
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
def read(variable, numpy=ResourceVariable.numpy):
    if variable.shape == (3,): print("READ", id(variable))
    return numpy(variable)
ResourceVariable.numpy = read
"""
XLA_LOOPS = {
    "fixed shapes": ("step = tf.function(step, jit_compile=True)\nwhile True: step(x)", 0),
    "any batch": (
        "step = tf.function(step, [tf.TensorSpec((None, 16))], jit_compile=True)\nwhile True: step(x)",
        0,
    ),
    "inside a graph": (
        """
step = tf.function(step, [tf.TensorSpec((None, 16))], jit_compile=True)
batches, outer = iter(tf.data.Dataset.from_tensor_slices(x).repeat().batch(6)), tf.function(lambda b: step(next(b)))
while True: outer(batches)
""",
        1,
    ),
    "a loop inside XLA": (
        """
optimizer.build(model.trainable_variables)
@tf.function(jit_compile=True)
def steps(count):
    for _ in tf.range(count):
        step(x)
while True: steps(tf.constant(3))
""",
        1,
    ),
}


@pytest.mark.parametrize(("after", "exposed"), [("pass", False), ("device.synchronize()", True)])
def test_a_scripts_wait_and_peak_memory_are_its_devices(measure, after, exposed):
    found = measure(source=BEHIND.replace("AFTER", after), seconds=0.5).measured
    assert found.data_wait_s > 0.02 if exposed else found.data_wait_s < 0.01
    assert found.peak_memory_bytes == 5  # without warm-up's


@pytest.mark.skipif(not hasattr(torch.backends.cuda.matmul, "fp32_precision"), reason="needs PyTorch 2.9")
@pytest.mark.parametrize(("capability", "expected"), [((8, 0), "tf32"), ((7, 5), "fp32")])
def test_tf32_is_seen_by_its_newer_flag_on_gpus_that_have_it(monkeypatch, request, capability, expected):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert precision([], SimpleNamespace(dtype=torch.float32, is_cuda=True, device=0)) == expected


def test_a_tensorflow_script_computes_in_tf32_by_default(measure):
    ampere = """
tf.config.get_visible_devices = lambda kind=None: [0]
tf.config.experimental.get_device_details = lambda _: {"compute_capability": (8, 0)}
while True: step(x)
"""
    assert measure(source=KERAS + ampere, backend="tf-mirrored").measured.precision == "tf32"


@pytest.mark.parametrize(
    "loop", [name if name == "any batch" else pytest.param(name, marks=pytest.mark.slow) for name in XLA_LOOPS]
)
def test_counting_xla_steps_reads_from_the_device_only_if_they_loop(measure, loop):
    """The one variable of a plain graph is on the CPU."""
    source, variables = XLA_LOOPS[loop]
    outcome = measure(source=KERAS + COUNTS_READS + source, backend="tf-mirrored")
    assert outcome.measured.samples_per_step == 6
    assert outcome.measured.warnings == ()
    assert len({line for line in outcome.log.splitlines() if line.startswith("READ ")}) == variables


def test_a_bare_process_group_names_its_transport(measure):
    wrap = "torch.distributed.init_process_group(); model = nn.parallel.DistributedDataParallel(model)\noptimizer ="
    assert measure(source=PLAIN.replace("optimizer =", wrap), workers=2).measured.transport == "gloo"


@pytest.mark.slow
def test_a_rank_is_not_given_an_interface_that_the_site_has_chosen(measure, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib0\n")
    source = "import os; assert 'GLOO_SOCKET_IFNAME' in os.environ and 'NCCL_SOCKET_IFNAME' not in os.environ" + PLAIN
    measure(source=source, env={"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
