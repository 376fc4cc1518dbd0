"""Streams, events, host syncs, copies and graphs, against planted times."""

import time

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.simulated_gpu

PLANTED_S = 0.2
AT_ONCE_S = PLANTED_S / 2


def host_seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def timed_event():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_since(start):
    end = timed_event()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def start_behind_work(busy):
    """Record an event behind a head start, so that the host's own delays are no part of what follows."""
    busy(0.1)
    return timed_event()


def test_a_kernel_returns_at_once_and_takes_its_time_on_the_device(busy):
    start = start_behind_work(busy)
    assert host_seconds(lambda: busy(PLANTED_S)) < AT_ONCE_S
    assert not torch.cuda.current_stream().query()
    assert seconds_since(start) == pytest.approx(PLANTED_S, rel=1e-3)
    assert torch.cuda.current_stream().query()


def test_two_streams_overlap_until_one_waits_for_the_other(busy):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    start = start_behind_work(busy)
    side.wait_stream(main)
    busy(0.05)
    with torch.cuda.stream(side):
        busy(0.12)
    main.wait_stream(side)
    busy(0.03)
    assert seconds_since(start) == pytest.approx(0.15, rel=1e-3)


def test_each_gpu_has_its_own_timeline(busy):
    with torch.cuda.device(1):
        busy(PLANTED_S)
    assert host_seconds(lambda: torch.cuda.synchronize(0)) < AT_ONCE_S
    assert host_seconds(lambda: torch.cuda.synchronize(1)) > AT_ONCE_S


@pytest.mark.parametrize(
    ("action", "blocks"),
    [
        pytest.param(lambda device, pinned, pageable: device[0].item(), True, id="item"),
        pytest.param(lambda device, pinned, pageable: device[:4].cpu(), True, id="cpu"),
        pytest.param(lambda device, pinned, pageable: device[:4].nonzero(), True, id="nonzero"),
        pytest.param(lambda device, pinned, pageable: device.copy_(pinned), True, id="blocking"),
        pytest.param(lambda device, pinned, pageable: device.copy_(pageable, non_blocking=True), True, id="pageable"),
        pytest.param(lambda device, pinned, pageable: device.copy_(pinned, non_blocking=True), False, id="pinned"),
        pytest.param(lambda device, pinned, pageable: device[:4].sum(), False, id="computed"),
    ],
)
def test_what_makes_the_host_wait(busy, action, blocks):
    size = 2**20
    tensors = torch.empty(size, device="cuda"), torch.empty(size, pin_memory=True), torch.empty(size)
    busy(PLANTED_S)
    assert (host_seconds(lambda: action(*tensors)) > AT_ONCE_S) == blocks


def test_an_upload_goes_at_the_rate_of_the_bus(busy, gpu):
    size = 2**30
    device = torch.empty(size, dtype=torch.uint8, device="cuda")
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    start = start_behind_work(busy)
    device.copy_(pinned, non_blocking=True)
    assert seconds_since(start) == pytest.approx(size / (gpu.host_gb_per_s * 1e9), rel=0.01)


def test_the_host_cannot_run_ahead_without_limit(busy):
    busy(PLANTED_S)
    assert host_seconds(lambda: [busy(1e-6) for _ in range(2000)]) > AT_ONCE_S


def test_a_graph_takes_its_time_at_each_replay_and_none_at_capture(busy):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    count = torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        busy(0.02)
        count += 1
        with torch.cuda.stream(side):
            busy(0.05)
        torch.cuda.current_stream().wait_stream(side)
    assert count.item() == 0

    start = start_behind_work(busy)
    for _ in range(3):
        graph.replay()
    assert seconds_since(start) == pytest.approx(0.15, rel=0.01)


def test_nvml_reads_the_share_of_the_time_that_kernels_ran(busy):
    torch.cuda.utilization()
    began = time.perf_counter()
    busy(0.1)
    time.sleep(0.4)
    assert torch.cuda.utilization() == pytest.approx(100 * 0.1 / (time.perf_counter() - began), abs=3)
