"""The answer so far, against a fake executor."""

from orchestrator.report.wording import word
from tests.fake_executor import FakeExecutor, Listener, run_on, timed

SWEEP = {"workload": "mlp", "workers": [1, 2], "batch_per_worker": 10}


def so_far(folder, *settings):
    def answer(trial):
        return timed(trial, trial.target.batch_per_worker / 1000 + 0.03 * (trial.resources.workers > 1))

    run_on(FakeExecutor(answer), SWEEP, folder, *settings, said=(said := Listener()))
    return [word(note) for note in said.coded("progress.so_far")]


def test_one_round_gives_a_figure_and_only_a_look_gives_advice(tmp_path):
    assert so_far(tmp_path) == [
        "So far, after 2 trials: not yet sure; 2 workers run at 0.50x.",
        "So far, after 6 trials: use 1 worker; 2 workers run at 0.50x (0.50 to 0.50).",
    ]
    assert so_far(tmp_path) == []


def test_many_curves_share_one_line(tmp_path):
    _, last = so_far(tmp_path, "batch_per_worker=5,10,1000")
    assert last == "So far, after 18 trials: more workers pay off on 1 of 3 curves."


def test_one_worker_count_has_nothing_to_tell(tmp_path):
    assert so_far(tmp_path, "workers=1") == []
