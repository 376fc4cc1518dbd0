"""Waiting is told from transfer, whatever the ranks' clocks say and wherever their files begin."""

import random

import pytest

from orchestrator.errors import InputError
from orchestrator.profiling.trace import one_timeline
from orchestrator.traces.verdict import analyze
from tests.traces.made_up import MS, data_parallel, trained, write_all


def jitter_us(step):
    return random.Random(step).uniform(0, 3 * MS)


def rank_2_loads_slowly(process, rank, step):
    process.load(20 * MS if rank == 2 else 100)
    process.kernel(10 * MS + jitter_us(step))


def even(process, rank, step):
    process.kernel(10 * MS + jitter_us(step))


@pytest.mark.parametrize("clocks_us", [None, [0, 7 * MS, -45 * MS, 3600e6]])
def test_the_straggler_and_what_holds_it_up_are_named(tmp_path, clocks_us):
    processes = data_parallel(rank_2_loads_slowly, clocks_us=clocks_us)
    first_collective = next(event for event in processes[1].events if "nccl" in event["name"])
    processes[1].events.remove(first_collective)
    answer = analyze(write_all(processes, tmp_path))
    assert (answer.cause, answer.straggler, answer.held_up_by) == ("straggler", 2, "input")
    assert answer.sites[0].kind == "input"
    assert answer.ranks[0].waiting_s == pytest.approx(7 * 0.0199, rel=0.01)
    assert answer.ranks[2].waiting_s == pytest.approx(0, abs=1e-4)


def test_a_slow_gpu_is_a_straggler_by_its_compute(tmp_path):
    processes = data_parallel(lambda process, rank, step: process.kernel((10 + 5 * rank) * MS), ranks=2)
    answer = analyze(write_all(processes, tmp_path))
    assert (answer.cause, answer.straggler, answer.held_up_by) == ("straggler", 1, "compute")


def test_ranks_that_are_late_in_turn_have_no_straggler(tmp_path):
    processes = data_parallel(lambda process, rank, step: process.kernel(30 * MS if step % 4 == rank else 10 * MS))
    answer = analyze(write_all(processes, tmp_path))
    assert (answer.cause, answer.straggler) == ("straggler", None)


def test_a_slow_link_is_transfer_whatever_its_kernel_is_called(tmp_path):
    answer = analyze(write_all(data_parallel(even, transfer_us=30 * MS, name="a_vendors_kernel"), tmp_path))
    assert (answer.cause, answer.straggler) == ("communication", None)
    assert [rank.waiting_s for rank in answer.ranks] == pytest.approx([0] * 4, abs=1e-4)
    assert answer.ranks[0].communication_s == pytest.approx(8 * 0.03)


def test_one_rank_cannot_tell_waiting(tmp_path):
    answer = analyze(write_all(data_parallel(rank_2_loads_slowly), tmp_path)[:1])
    assert (answer.ranks[0].waiting_s, answer.straggler) == (None, None)
    assert "trace.one_rank" in [note.code for note in answer.warnings]


def test_the_joined_trace_of_a_sweep_is_taken_apart_again(tmp_path):
    path = tmp_path / "joined.json"
    path.write_text(one_timeline([process.text() for process in data_parallel(rank_2_loads_slowly)]))
    assert analyze([path]).straggler == 2


def test_files_of_two_runs_are_refused(tmp_path):
    first = write_all(data_parallel(even), tmp_path / "first")
    later = data_parallel(lambda process, rank, step: even(process, rank, step + 50), clocks_us=[86400e6] * 4)
    second = write_all(later, tmp_path / "second")
    smaller = write_all(data_parallel(even, ranks=2), tmp_path / "smaller")
    for paths, reason in [
        ([first[0], second[0]], "both traces of rank 0"),
        ([first[0], second[1]], "apart, and share no collective"),
        ([first[0], smaller[1]], "a run on 4 ranks"),
    ]:
        with pytest.raises(InputError, match=reason):
            analyze(paths)


def test_files_that_state_no_rank_must_be_of_the_same_time(tmp_path):
    def recorded(name, clock_us):
        return trained(lambda process: process.kernel(MS), clock_us=clock_us).write(tmp_path / name)

    assert len(analyze([recorded("rank0.json", 0), recorded("rank1.json", 100)]).ranks) == 2
    with pytest.raises(InputError, match="apart"):
        analyze([recorded("a.json", 0), recorded("c.json", 60e6)])


@pytest.mark.parametrize(("jitter_ms", "cause"), [(1, "straggler"), (200, None)])
def test_collectives_that_end_raggedly_are_matched_or_else_inconclusive(tmp_path, jitter_ms, cause):
    processes = data_parallel(lambda process, rank, step: process.kernel((10 + 50 * rank) * MS), ranks=2)
    draws = random.Random(0)
    for event in processes[0].events:
        if "nccl" in event["name"]:
            event["dur"] += draws.uniform(0, jitter_ms * MS)
    assert analyze(write_all(processes, tmp_path)).cause == cause
