"""What the GPU says of itself, and its memory."""

import os
import subprocess
import sys

import psutil
import pytest

from orchestrator.node.hardware import describe

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.simulated_gpu

GIB = 2**30


def printed_by(code, *before, **env):
    command = [*before, sys.executable, "-c", f"import torch\n{code}"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_cuda_and_nvml_name_the_gpus_that_were_asked_for(gpu):
    assert describe().gpus == [gpu.name] * 2
    assert describe().gpu_memory_bytes == gpu.memory_mib * 2**20
    assert torch.cuda.device_count() == 2
    assert torch.cuda.get_device_name(1) == gpu.name
    assert torch.cuda.get_device_capability() == gpu.capability
    assert torch.backends.cudnn.version() > 90000


def test_no_library_of_nvidias_is_loaded():
    torch.ones(1, device="cuda")
    assert [part.path for part in psutil.Process().memory_maps() if "/nvidia/" in part.path] == []


def test_memory_runs_out_at_the_gpus_size_and_costs_the_host_nothing():
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    resident = psutil.Process().memory_info().rss
    held = torch.zeros(free - GIB, dtype=torch.uint8, device="cuda")
    assert psutil.Process().memory_info().rss - resident < GIB / 10
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2 * GIB, dtype=torch.uint8, device="cuda")
    torch.empty(2 * GIB, dtype=torch.uint8, device="cuda:1")

    del held
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free


def test_visible_devices_expandable_segments_and_a_fork_after_the_start():
    code = """
import os
print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).pci_bus_id)
print(torch.ones(3, device="cuda").sum().item(), torch.cuda.memory_snapshot()[0]["is_expandable"])
try:
    torch.empty(2**37, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print("oom", flush=True)
if not os.fork():
    import ctypes
    os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    printed = printed_by(code, CUDA_VISIBLE_DEVICES="1", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert printed.splitlines() == ["1 1", "3.0 True", "oom", "3"]  # The last is CUDA's "not initialized".


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_type", "attention"), [("T4", "Efficient"), ("A100-80GB", "Flash")])
def test_torch_chooses_its_kernels_by_the_gpu(gpu_type, attention):
    # If Python exits just after a backward pass, while autograd's own thread still tidies up, the process may abort.
    code = """
torch.autograd.set_multithreading_enabled(False)
heads = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.half, requires_grad=True)
output = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
output.sum().backward()
print(output.grad_fn.name())
"""
    launcher = (sys.executable, "-m", "orchestrator.simulated_gpu", "--gpu", gpu_type, "--")
    assert printed_by(code, *launcher) == f"ScaledDotProduct{attention}AttentionBackward0"
