"""A trace that shows little, or files that do not belong together, get no sure verdict."""

import json

import pytest

import orchestrator
from orchestrator.errors import InputError
from tests.traces.made_up import MS, data_parallel, trained, write_all
from tests.traces.test_commands import command


def loading(process):
    process.load(30 * MS)
    process.kernel(10 * MS)
    process.item()


def computing(process):
    process.kernel(10 * MS)
    process.item()


def keeping(process, *categories):
    process.events = [event for event in process.events if event["cat"] in categories]
    return process


@pytest.mark.parametrize(("step", "cause", "step_s"), [(loading, "input", 0.04), (computing, "compute", 0.01)])
def test_a_lone_step_includes_the_wait_for_its_batch(tmp_path, step, cause, step_s):
    answer = orchestrator.load(trained(step, steps=1).write(tmp_path / "trace.json")).summary()
    assert (answer.cause, answer.step_s) == (cause, pytest.approx(step_s, rel=0.01))
    assert "trace.one_step" in [warning.code for warning in answer.warnings]


def test_launches_without_kernels_are_not_read_as_training_on_cpus(tmp_path):
    blind = keeping(trained(loading, gpu=None), "cpu_op", "user_annotation", "cuda_runtime")
    results = orchestrator.load(blind.write(tmp_path / "blind.json"))
    assert results.summary().cause is None
    changed = results.compare(orchestrator.load(trained(loading).write(tmp_path / "whole.json")))["trace"]
    assert changed["parts"] == changed["sites"] == changed["kernels"] == []


def test_nothing_is_said_of_a_host_that_the_trace_lacks(tmp_path):
    answer = orchestrator.load(keeping(trained(loading), "kernel").write(tmp_path / "trace.json")).summary()
    assert (answer.cause, answer.findings) == (None, ())


def test_a_gate_does_not_pass_for_lack_of_steps(tmp_path):
    quick, slow = trained(computing).write(tmp_path / "a.json"), trained(loading, steps=2).write(tmp_path / "b.json")
    done = command("compare", quick, slow, "--fail-below", 0.9)
    assert done.exit_code == 1
    assert "e-1" not in done.stdout
    unmarked = keeping(trained(loading), "kernel", "cuda_runtime").write(tmp_path / "c.json")
    with pytest.raises(InputError, match="marks none"):
        command("compare", quick, unmarked, "--fail-below", 0.9)


def test_two_jobs_at_one_time_are_not_two_ranks(tmp_path):
    first = trained(loading).write(tmp_path / "a.json")
    assert len(orchestrator.load([first, tmp_path / ".." / tmp_path.name / "a.json"]).summary().ranks) == 1
    with pytest.raises(InputError, match="no such file"):
        orchestrator.load([first, tmp_path / "b.json"])
    trained(computing).write(tmp_path / "b.json")
    with pytest.raises(InputError, match="state no rank"):
        orchestrator.load(tmp_path)


def test_a_ranks_empty_file_is_not_passed_over(tmp_path):
    write_all(data_parallel(lambda process, *_: process.kernel(MS), ranks=2), tmp_path)[1].write_text("")
    with pytest.raises(InputError, match=r"rank1\.json: holds no traceEvents"):
        orchestrator.load(tmp_path)


def test_a_trace_does_not_hide_the_timings_beside_it(tmp_path):
    trained(loading).write(tmp_path / "trace.json")
    (tmp_path / "1gpu.log").write_text("step 1 100 samples/s\nstep 2 100 samples/s\n")
    assert orchestrator.load(tmp_path).summary().cause == "input"
    (tmp_path / "2gpu.log").write_text("step 1 190 samples/s\nstep 2 190 samples/s\n")
    [curve] = orchestrator.load(tmp_path).summary().curves
    assert curve.points[1].speedup == pytest.approx(1.9)


def test_a_list_of_events_may_follow_a_byte_order_mark(tmp_path):
    (tmp_path / "events.json").write_text(json.dumps(trained(loading).events), encoding="utf-8-sig")
    assert orchestrator.load(tmp_path / "events.json").summary().cause == "input"


def test_what_is_said_of_the_straggler_is_its_own_when_waiting_is_the_second_cost(tmp_path):
    def step(process, rank, _):
        process.load(10 * MS if rank == 1 else 1)
        process.kernel(10 * MS)

    write_all(data_parallel(step, transfer_us=30 * MS), tmp_path)
    [line] = [line for line in command("analyze", tmp_path).stdout.splitlines() if "on rank 1," in line]
    assert line.endswith("for 10 ms a step")
