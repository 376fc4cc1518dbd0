"""Traces with a planted cost get its cause, its size and its place."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.traces.intervals import Intervals
from orchestrator.traces.verdict import analyze
from tests.traces.made_up import MS, Process, trained


@pytest.fixture
def verdict(tmp_path):
    return lambda process, **how: analyze([process.write(tmp_path / "trace.json", **how)])


def slow_loader(process):
    process.load(
        30 * MS, **{"Call stack": "/env/site-packages/torch/utils/data/dataloader.py(5): f;train.py(42): main"}
    )
    process.kernel(10 * MS)
    process.item()


def honest_item(process):
    process.kernel(50 * MS)
    process.item()


def sync_in_a_loop(process):
    for _ in range(100):
        process.kernel(5, "aten::norm")
        process.item()
        process.host += 20


def tiny_kernels(process):
    for _ in range(200):
        process.kernel(2, "aten::add")


def hidden_loader(process):
    process.load(5 * MS)
    process.kernel(20 * MS)


def host_work_behind_a_sync(process):
    honest_item(process)
    process.host += 20 * MS


def host_work(process):
    process.kernel(MS)
    with process.inside("aten::sort"):
        process.host += 20 * MS


def pageable_copy(process):
    with process.inside("aten::to"):
        process.queue("Memcpy HtoD (Pageable -> Device)", 10 * MS, process.call("MemcpyAsync"), "gpu_memcpy")
    process.kernel(10 * MS)


def empty_cache(process):
    process.kernel(10 * MS)
    process.call("Free", process.free - process.host + 5 * MS)


@pytest.mark.parametrize("api", ["cuda", "hip"])
@pytest.mark.parametrize(
    ("step", "cause", "share", "operator"),
    [
        (slow_loader, "input", 0.75, ""),
        (sync_in_a_loop, "host_sync", 0.87, "aten::item"),
        (tiny_kernels, "launch", 0.83, "aten::add"),
        (host_work_behind_a_sync, "host_sync", 0.29, "aten::item"),
        (host_work, "pause", 0.95, "aten::sort"),
        (pageable_copy, "copy", 0.5, "Pageable"),
        (empty_cache, "host_sync", 0.33, "Free"),
    ],
)
def test_a_planted_cost_is_found(verdict, api, step, cause, share, operator):
    answer = verdict(trained(step, api=api))
    assert answer.cause == cause
    assert answer.costs[0].share == pytest.approx(share, abs=0.02)
    assert answer.sites[0].kind == cause
    assert operator in answer.sites[0].code
    [rank] = answer.ranks
    parts = rank.compute_s + rank.exposed_communication_s + rank.exposed_copy_s + sum(rank.idle_by.values())
    assert parts == pytest.approx(rank.span_s)


@pytest.mark.parametrize("step", [honest_item, hidden_loader])
def test_what_never_idles_the_gpu_is_not_blamed(verdict, step):
    answer = verdict(trained(step))
    assert (answer.cause, answer.sites) == ("compute", ())


def test_a_short_sync_is_not_blamed_for_the_launch_bound_step_around_it(verdict):
    answer = verdict(trained(lambda process: (tiny_kernels(process), tiny_kernels(process), process.item())))
    assert answer.cause == "launch"


def test_the_stacks_of_2021_give_the_line(verdict):
    site = verdict(trained(slow_loader), old=True).sites[0]
    assert (site.file, site.line, site.source) == ("train.py", 42, "trace")
    assert site.saves_s == pytest.approx(0.03, rel=0.01)


def test_python_frames_give_the_users_function_and_say_that_it_is_no_more(verdict):
    def step(process):
        with (
            process.inside("train.py(10): log_norms", "python_function"),
            process.inside("torch/functional.py(99): norm", "python_function"),
        ):
            sync_in_a_loop(process)

    answer = verdict(trained(step))
    assert (answer.sites[0].place, answer.sites[0].what["function"]) == ("train.py:10", "log_norms")
    assert answer.sites[0].what["calls"] == pytest.approx(100, abs=1)
    assert [(kernels.file, kernels.line) for kernels in answer.lines] == [("train.py", 10)]
    assert "trace.functions_only" in [note.code for note in answer.warnings]


def test_a_graphs_kernels_share_one_launch(verdict):
    def step(process):
        correlation = process.call("GraphLaunch")
        for _ in range(100):
            process.queue("fused", 100, correlation)

    answer = verdict(trained(step))
    assert (answer.cause, answer.steps, answer.kernels[0].operator) == ("compute", 6, "fused")
    assert answer.kernels[0].time_s == pytest.approx(0.01)


def test_work_that_was_launched_before_the_trace_is_outside_the_span(verdict):
    process = Process()
    process.queue("earlier", 30 * MS, 1)
    process.kernel(10 * MS)
    process.queue("launched by a call that was not recorded", 10 * MS, 998)
    process.kernel(10 * MS)
    [rank] = verdict(process).ranks
    assert (rank.span_s, rank.compute_s) == pytest.approx((0.03, 0.03))


def test_without_marks_the_optimizer_gives_the_steps_and_a_warm_up_is_left_out(verdict):
    process = Process()
    process.kernel(MS)
    with process.inside("aten::cudnn_convolution"):
        process.host += 900 * MS
    for _ in range(5):
        with process.inside("Optimizer.step#SGD.step", "user_annotation"):
            process.kernel(20 * MS)
    answer = verdict(process)
    assert (answer.steps, answer.cause) == (5, "compute")
    assert answer.step_s == pytest.approx(0.02)
    assert answer.ranks[0].idle_s > 0.8


def test_a_gap_that_the_host_did_not_cause_is_inconclusive(verdict):
    def step(process):
        process.free += 30 * MS
        process.kernel(10 * MS)

    assert verdict(trained(step)).cause is None


def test_each_device_of_one_process_gets_a_row(verdict):
    def step(process):
        for process.device in (0, 1):
            process.kernel(10 * MS)

    assert [(rank.rank, rank.device) for rank in verdict(trained(step)).ranks] == [(0, 0), (1, 1)]


@pytest.mark.parametrize(
    ("gpu", "cause", "note"), [(None, "input", "trace.on_cpu"), ("H100", None, "trace.no_kernels")]
)
def test_a_trace_without_kernels_is_judged_only_on_a_machine_without_a_gpu(verdict, gpu, cause, note):
    def step(process):
        process.load(30 * MS)
        with process.inside("aten::mm"):
            process.host += 10 * MS

    answer = verdict(trained(step, gpu=gpu))
    assert (answer.cause, answer.on_gpu, answer.warnings[0].code) == (cause, False, note)


_INTERVALS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(_INTERVALS, _INTERVALS)
def test_intervals_behave_as_sets(first, second):
    sets = [{moment for start, end in pairs for moment in range(start, end)} for pairs in (first, second)]
    ours, theirs = (
        Intervals.union([pair[0] for pair in pairs], [pair[1] for pair in pairs]) for pairs in (first, second)
    )
    assert (ours | theirs).seconds == len(sets[0] | sets[1])
    assert (ours & theirs).seconds == len(sets[0] & sets[1])
    assert (ours - theirs).seconds == len(sets[0] - sets[1])
    assert ours.seconds_before([15]) == [len({moment for moment in sets[0] if moment < 15})]
