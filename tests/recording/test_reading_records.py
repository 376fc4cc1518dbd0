"""What is read from made-up records, whose right answers are known."""

import json

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.main import app
from orchestrator.recording import reading
from tests.made_up_record import MadeUp, stall

ALWAYS = range(10**9)


def answer(*folders):
    return orchestrator.load(list(folders)).summary().to_json()


def command(*words):
    done = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_two_sizes_give_the_speed_up_of_their_clocks_and_no_interval(tmp_path):
    one = MadeUp(ranks=1, checkpoint=(100, 1.0))
    two = MadeUp(ranks=2, steps=200, backward_s=0.05, checkpoint=(50, 1.0), ranks_on_node=2)
    said = answer(one.write(tmp_path / "one"), two.write(tmp_path / "two"))
    [curve] = said["curves"]
    point = curve["points"][1]
    assert said["basis"] == point["basis"] == "recorded"
    assert point["whole_run"]["speedup"] == pytest.approx(one.wall_s / two.wall_s, rel=0.002)
    assert (point["repeats"], point["speedup_low"], point["whole_run"]["speedup_low"]) == (1, None, None)
    assert set(point["causes"]) == {"communication", "checkpoint"}
    [saving] = said["records"][1]["recurring"]
    assert (saving["cause"], saving["times"], saving["every_steps"], saving["line"]) == ("checkpoint", 4, 50, 30)
    assert (said["slow_ranks"], said["hang"]) == ([], None)


def test_several_runs_of_a_size_are_its_repeats(tmp_path):
    for index in range(4):
        MadeUp(ranks=1 + index % 2, seed=index, started_at=1e9 + 100 * index).write(tmp_path / str(index))
    [curve] = answer(tmp_path)["curves"]
    assert [point["repeats"] for point in curve["points"]] == [2, 2]
    assert curve["points"][1]["speedup_low"] < 2 < curve["points"][1]["speedup_high"]


def test_a_held_global_batch_is_strong_scaling_and_another_model_is_another_curve(tmp_path):
    MadeUp(ranks=1, batch=32).write(tmp_path / "a")
    MadeUp(ranks=2, batch=16).write(tmp_path / "b")
    [curve] = answer(tmp_path)["curves"]
    assert (curve["scaling"], curve["key"]["global_batch"]) == ("strong", 32)
    MadeUp(ranks=4, batch=8, facts={"parameters": 5000}).write(tmp_path / "c")
    assert [len(curve["points"]) for curve in answer(tmp_path)["curves"]] == [2, 1]


def test_a_slow_rank_is_named_with_its_node_and_line(tmp_path):
    [slow] = answer(MadeUp(ranks=16, ranks_on_node=4, delays={9: (0.02, ALWAYS)}).write(tmp_path))["slow_ranks"]
    assert (slow["rank"], slow["node"], slow["line"], slow["code"]) == (9, "node2", 20, "augment(x)")
    assert slow["late_s"] == pytest.approx(0.02, rel=0.25)


@pytest.mark.parametrize("steps, until", [(range(500, 1000), None), (range(500, 700), 700)])
def test_a_slow_down_is_placed_in_time_and_on_its_rank_and_line(tmp_path, steps, until):
    [run] = answer(MadeUp(ranks=4, steps=1000, delays={2: (0.03, steps)}).write(tmp_path))["records"]
    [slowdown] = run["slowdowns"]
    assert [slow["rank"] for slow in run["slow_ranks"]] == ([] if until else [2])
    assert slowdown["step"] == pytest.approx(500, abs=4)
    assert slowdown["until_step"] == (until and pytest.approx(until, abs=4))
    assert (slowdown["ranks"], slowdown["nodes"], slowdown["line"]) == ([2], ["node2"], 20)
    assert slowdown["lost_s"] == pytest.approx(0.03 * len(steps), rel=0.05)


def test_noise_and_checkpoints_give_no_slow_rank_and_no_slow_down(tmp_path):
    for seed in range(12):
        job = MadeUp(ranks=8, steps=60 * (1 + seed), noise=0.2, checkpoint=(50, 2.0), seed=seed, started_at=1e9 + seed)
        job.write(tmp_path / str(seed))
    runs = answer(tmp_path)["records"]
    assert len(runs) == 12
    assert [run["output"] for run in runs if run["slow_ranks"] or run["slowdowns"]] == []


def test_a_restart_goes_on_in_one_run_and_its_time_is_not_in_the_rate(tmp_path):
    first = MadeUp(finished=False, noise=0, last_facts={0: stall(400, 11, True), 1: stall(400, 20, False)})
    first.write(tmp_path)
    MadeUp(noise=0, started_at=first.started_at + 625).write(tmp_path)
    said = answer(tmp_path)
    [run] = said["records"]
    [restart] = run["restarts"]
    assert (run["steps"], run["state"], said["hang"]) == (800, "finished", None)
    assert (run["startup_s"], restart["lost_s"]) == pytest.approx((5, 605), abs=0.1)
    assert restart["hang"]["waiting_for"] == [1]
    assert said["curves"][0]["points"][0]["whole_run"]["samples_per_s"] == pytest.approx(32 / 0.05)


def test_a_folder_for_each_task_is_one_run_and_one_alone_says_what_it_lacks(tmp_path):
    job = MadeUp(ranks=4, ranks_on_node=2)
    folders = [job.write(tmp_path / "a", only=(0, 1)), job.write(tmp_path / "b", only=(2, 3))]
    assert [(run["workers"], run["nodes"]) for run in answer(*folders)["records"]] == [(4, 2)]
    assert "holds 2 of 4 ranks" in " ".join(answer(folders[1])["warnings"])


@pytest.mark.parametrize(
    "stalls, awaited",
    [
        ({0: stall(400, 11, True), 1: stall(400, 20, False), 2: stall(400, 11, True)}, [1]),
        # On GPUs all wait where they read a result, and none in a collective.
        ({0: stall(400, 12, False), 1: stall(400, 12, False), 2: stall(400, 20, False)}, [2]),
        ({0: stall(400, 11, True), 2: stall(400, 11, True)}, [1]),
        ({rank: stall(400, 11, True) for rank in range(3)}, []),
    ],
    ids=["in_own_code", "on_gpus", "frozen", "all_waiting"],
)
def test_a_hang_names_the_ranks_that_the_others_wait_for(tmp_path, stalls, awaited):
    hang = answer(MadeUp(ranks=3, finished=False, last_facts=stalls).write(tmp_path))["hang"]
    assert (hang["since_s"], hang["waiting_for"]) == (300, awaited)
    assert hang["ranks"][0]["ranks"] == (awaited or [0, 1, 2])


@pytest.mark.parametrize(
    "job",
    [
        MadeUp(finished=False, last_facts={0: stall(400, 40, False, idle=False), 1: stall(400, 11, True)}),
        MadeUp(finished=False, checkpoint=(100, 280), last_facts={0: stall(400, 30, False), 1: stall(400, 11, True)}),
        MadeUp(finished=False, last_facts={0: stall(200, 30, False), 1: stall(200, 11, True)}),
        MadeUp(last_facts={0: stall(400, 30, False), 1: stall(400, 11, True)}),
    ],
    ids=["validating", "as_long_as_earlier_checkpoints", "went_on", "ended_well"],
)
def test_a_stop_that_is_no_hang(tmp_path, job):
    assert answer(job.write(tmp_path))["hang"] is None


def test_a_file_cut_anywhere_is_read_as_far_as_it_is_whole(tmp_path):
    [path] = reading.files_in(MadeUp(ranks=1, steps=100).write(tmp_path))
    whole = path.read_bytes()
    steps = []
    for length in [*range(0, len(whole), 293), len(whole)]:
        path.write_bytes(whole[:length] + bytes(length % 2 * 100))  # A crash may leave zeros.
        steps.append(sum(run["steps"] for run in answer(tmp_path)["records"]))
    assert steps == sorted(steps) and (steps[0], steps[-1]) == (0, 100)


def test_what_is_no_record_is_refused_by_name(tmp_path):
    record = MadeUp().write(tmp_path / "record")
    with pytest.raises(orchestrator.InputError, match=r"times\.csv: is no record"):
        orchestrator.load([record, tmp_path / "times.csv"])
    reading.files_in(record)[0].write_text("something else")
    with pytest.raises(orchestrator.InputError, match="is no rank's file"):
        orchestrator.load(record)


def test_compare_and_predict_take_records(tmp_path):
    for ranks in (1, 2, 4):
        MadeUp(ranks=ranks, ranks_on_node=8, noise=0).write(tmp_path / "sizes" / str(ranks))
    slower = MadeUp(ranks=2, ranks_on_node=8, noise=0, delays={1: (0.05, ALWAYS)}).write(tmp_path / "slower")
    compared = json.loads(command("compare", tmp_path / "sizes/2", slower, "--json"))
    assert (compared["basis"], compared["rehearsal"]) == ("recorded", None)
    assert compared["points"][0]["ratio"] == pytest.approx(0.5)
    assert compared["slower_lines"][0]["line"] == 20
    predicted = json.loads(command("predict", tmp_path / "sizes", "--workers", "2,3", "--json"))["predictions"]
    assert [point["basis"] for point in predicted] == ["recorded", "interpolated"]
    assert predicted[1]["samples_per_s"] == pytest.approx(3 * 16 / 0.05, rel=0.05)


def test_the_answer_leads_with_a_hang_and_the_report_with_the_timeline(tmp_path):
    stalls = {0: stall(400, 11, True), 1: stall(400, 20, False)}
    record = MadeUp(finished=False, last_facts=stalls, facts={"node": "<b>node"}).write(tmp_path)
    said = command("analyze", record)
    assert "no step has ended for 5 min, and the other ranks wait for rank 1" in said.splitlines()[0]
    assert "rank 1 on <b>node: at train.py:20" in said
    page = (record / "report.html").read_text()
    assert "The run over time" in page.partition('id="lead"')[2].partition("</figure>")[0]
    assert "<b>node" not in page
    assert len(orchestrator.load(record).steps) == 800
