"""What the loop makes of a script's trials, against a fake executor."""

from dataclasses import replace

import pytest

import orchestrator
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.spec.result import TimeResult
from tests.fake_executor import HARDWARE, FakeExecutor, run_on, timed

LABELS = ["workers", "backend", "scaling", "batch_per_worker", "grad_accumulation", "global_batch"]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "train.py").touch()

    def run(executor, *settings, **options):
        sweep = {"script": "train.py", "workers": [1, 2], "repeats": 2, "base_dir": tmp_path}
        return run_on(executor, sweep, tmp_path / "out", *settings, **options)

    return run


def counting(*by_workers):
    """For 1 and 2 workers: backend, batch, accumulation and replicas."""

    def answer(trial):
        backend, batch, steps, replicas = by_workers[trial.resources.workers - 1]
        counts = {"counted_batch": batch, "counted_accumulation": steps, "replicas": replicas}
        return timed(trial, backend=backend, samples_per_step=batch * steps * replicas, **counts)

    return FakeExecutor(answer)


DDP, FSDP = "torch-ddp", "torch-fsdp"


@pytest.mark.parametrize(
    ("one", "two", "labels"),
    [
        ((DDP, 8, 4, 1), (FSDP, 8, 4, 2), [(1, FSDP, "weak", 8, 4, 32), (2, FSDP, "weak", 8, 4, 64)]),
        ((DDP, 64, 1, 1), (DDP, 32, 1, 2), [(1, DDP, "strong", 64, 1, 64), (2, DDP, "strong", 32, 1, 64)]),
        ((DDP, 8, 4, 1), (DDP, 8, 2, 2), [(1, DDP, "strong", 8, 4, 32), (2, DDP, "strong", 8, 2, 32)]),
        ((DDP, 8, 1, 1), (DDP, 8, 1, 1), [(1, DDP, "strong", 8, 1, 8), (2, DDP, "strong", 8, 1, 8)]),
        ((DDP, 17, 1, 1), (DDP, 19, 1, 2), [(1, DDP, "weak", 0, 1, 0), (2, DDP, "weak", 0, 1, 0)]),
    ],
    ids=["shards on several", "divides its batch", "divides its accumulation", "tensor parallel", "uneven batches"],
)
def test_a_curve_is_labelled_as_counted_and_stays_one_curve(run, tmp_path, one, two, labels):
    run(counting(one, two), "workers=2")  # so that stored rows must be put right too
    trials = run(executor := counting(one, two))
    assert sorted(set(trials[LABELS].fillna(0).itertuples(index=False, name=None))) == labels
    assert len(orchestrator.load(tmp_path / "out").summary().curves) == 1
    run(executor)
    assert len(executor.ran) <= 4


def test_the_largest_global_batch_applies_to_what_was_counted(run, tmp_path):
    run(counting((DDP, 8, 4, 1), (DDP, 8, 4, 2)))
    results = orchestrator.load(tmp_path / "out")
    assert [results.advice(max_global_batch=most)[0].best.workers for most in (64, 63)] == [2, 1]


def test_changed_settings_are_not_pooled(run, tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/model.yaml").write_text("width: 4")
    executor = FakeExecutor(lambda trial: replace(timed(trial), read=frozenset(["conf/model.yaml", "gone.json"])))
    run(executor, "workers=1")
    (tmp_path / "conf/model.yaml").write_text("width: 8")
    with pytest.raises(InputError, match=r"settings have changed in conf/model\.yaml"):
        run(executor)
    (tmp_path / "conf/model.yaml").write_text("width: 4")
    executor.answer = lambda trial: (tmp_path / "conf/model.yaml").write_text("width: 2") and timed(trial)
    with pytest.raises(OrchestratorError, match="changed during the sweep"):
        run(executor)


def test_a_secret_that_the_script_loaded_is_in_no_file(run, tmp_path):
    secret = "loaded-7Hq2-late"
    failed = TimeResult("failed", f"401 for {secret}", log=f"using {secret}", secrets=(secret,))
    trials = run(FakeExecutor(lambda trial: timed(trial) if trial.resources.workers == 1 else failed))
    stored = trials.to_csv() + "".join(path.read_text() for path in tmp_path.glob("out/logs/*"))
    assert (secret in stored, stored.count("<secret-")) == (False, 2)


@pytest.mark.parametrize(("error", "starts"), [("KeyError: 'data'", 1), ("AssertionError: needs a world size of 2", 2)])
def test_a_script_that_fails_is_started_again_only_if_more_workers_could_help(run, error, starts):
    executor = FakeExecutor(lambda trial: TimeResult("failed", error))
    with pytest.raises(OrchestratorError, match=error):
        run(executor)
    assert len(executor.ran) == starts


def test_how_a_script_must_be_started_is_learnt_once(run):
    def answer(trial):
        wrong = trial.resources.workers > 1 and trial.target.start != "copies"
        return TimeResult("skipped", "not so", start_again="copies") if wrong else timed(trial)

    assert run(executor := FakeExecutor(answer))["status"].tolist() == ["ok"] * 4
    assert [trial.target.start for trial in executor.ran if trial.resources.workers > 1] == [
        "typed",
        "copies",
        "copies",
    ]


def test_repeats_that_share_a_start_do_not_pass_for_independent_ones(run, tmp_path):
    executor = FakeExecutor(lambda trial: replace(timed(trial), more=[timed(trial)] * (trial.task.repeats - 1)))
    trials = run(executor, "repeats=4")
    assert [trial.task.repeats for trial in executor.ran] == [3, 3, 1, 1]
    assert (len(trials), trials["start_id"].nunique()) == (8, 4)
    two = orchestrator.load(tmp_path / "out").summary().curves[0].points[1]
    assert two.speedup_low < 1.95 < 2.05 < two.speedup_high  # though no timing differs from another


def test_a_machine_with_no_guard_refuses_a_script_unless_it_is_overruled(run, tmp_path, monkeypatch):
    executor = FakeExecutor(hardware=replace(HARDWARE, file_guard=False))
    with pytest.raises(OrchestratorError, match="ORCHESTRATOR_FILE_GUARD=none"):
        run(executor)
    assert executor.ran == []
    assert not (tmp_path / "out").exists()
    monkeypatch.setenv("ORCHESTRATOR_FILE_GUARD", "none")
    run(executor)
    assert {trial.resources.env["ORCHESTRATOR_FILE_GUARD"] for trial in executor.ran} == {"none"}
