import pytest

from orchestrator.simulated_gpu.gpus import GPUS, simulated_type


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated_gpu") and not simulated_type():
        pytest.skip("runs under `make test-gpu-sim`")


@pytest.fixture
def gpu():
    return GPUS[simulated_type()]


@pytest.fixture
def busy(gpu):
    """A function that queues so many seconds of work on the current stream."""
    import torch

    torch.cuda.synchronize()
    return lambda seconds: torch.cuda._sleep(int(seconds * gpu.clock_mhz * 1e6))
