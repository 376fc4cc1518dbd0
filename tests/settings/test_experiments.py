"""Experiments on a script whose rate is a formula of its settings."""

import json
import math
import random
from dataclasses import replace

import pytest

from orchestrator.diagnosis.summarize import summarize
from orchestrator.report.wording import word
from orchestrator.results.folder import Folder
from orchestrator.results.store import read_tables
from orchestrator.results.stored_notes import slow_transport
from orchestrator.settings.cores import AFFINITY
from orchestrator.spec.launch import UNSET
from orchestrator.spec.note import Note
from orchestrator.spec.profile import SiteRow
from orchestrator.spec.result import TimeResult
from orchestrator.spec.setting import CoreUse, Setting, SettingKey, SettingsSeen, Where
from orchestrator.tuning.experiments import evidence
from orchestrator.tuning.experiments.task import ExperimentTask
from tests.fake_executor import FakeExecutor, quiet, run_on, timed

SLOWED = {"detect_anomaly": {"step_time_s": 0.06}}


def argument(name, line=1, **more):
    where = Where("train.py", line, f"{name}=True,")
    key = SettingKey("argument", "lightning", name)
    return Setting(key, name, f"{name}=True", where, False, "Trainer", **{"suspicion": 0.5} | more)


class Script(FakeExecutor):
    """Its step takes 0.1 s. `without` gives, by a setting's name, what its trial has otherwise, or its result."""

    def __init__(self, settings, without, watched_s=100, core_use=None, **always):
        seen = SettingsSeen(settings, core_use)
        super().__init__(self._answer, watch=lambda trial: replace(quiet(trial, watched_s=watched_s), settings=seen))
        self.without, self.always = without, always

    def _answer(self, trial):
        changes = {}
        for key in getattr(trial.task, "resets", ()):
            changes = self.without.get(key.name, {})
        if isinstance(changes, TimeResult):
            return changes
        return timed(trial, **{"loss": 1.0, "weights": "[0.1, -0.2]"} | self.always | changes)

    @property
    def experiments(self):
        return [trial for trial in self.ran if isinstance(trial.task, ExperimentTask)]


@pytest.fixture
def curve(tmp_path):
    (tmp_path / "train.py").write_text("import torch\n")

    def run(script, **keys):
        sweep = {"script": "train.py", "workers": [1, 2], "repeats": 3, "base_dir": tmp_path} | keys
        run_on(script, sweep, tmp_path / "out")
        return summarize(read_tables(Folder(tmp_path / "out"))).curves[0]

    return run


def test_a_costly_setting_is_a_site_on_every_point_with_its_saving(curve):
    script = Script([argument("harmless"), argument("detect_anomaly", 32, debugging=True)], SLOWED)
    for point in curve(script).points:
        [site] = point.sites
        assert (site.place, site.kind, site.source) == ("train.py:32", "setting", "experiment")
        assert (site.saves_s, site.lost_s) == pytest.approx((0.04, 0))
        assert word(site.fix) == "remove detect_anomaly=True"
    # One trial clears the first. The second takes two paired rounds on each point.
    assert len(script.experiments) == 1 + 4 + 4


def test_a_cause_comes_before_the_lines_that_bear_it_and_its_fix_before_any_guess(curve):
    facts = {"bound_to": 1, "cores": 8, "by_line": False}
    affinity = Setting(AFFINITY, "affinity", "it", Where("machine.py", 6, "..."), suspicion=1, facts=facts)
    script = Script([affinity], {"affinity": {"step_time_s": 0.07}})
    seen = script.watch
    rows = [SiteRow("train.py", 9, "decode()", "input", 0.04), SiteRow("train.py", 20, "save()", "checkpoint", 0.02)]
    script.watch = lambda trial: replace(seen(trial), sites=rows)
    point = curve(script).points[1]
    assert [(site.line, round(site.saves_s, 3)) for site in point.sites] == [(6, 0.03), (20, 0.02), (9, 0.01)]
    assert (point.fixes[0].name, point.fixes[0].gain) == ("environment", pytest.approx(0.1 / 0.07))


def test_a_small_measured_gain_does_not_displace_the_fix_for_costlier_work_between_steps(curve):
    script = Script([argument("option")], {"option": {"step_time_s": 0.08}})
    rows = [SiteRow("train.py", 20, "save()", "checkpoint", 0.1)]
    seen = SettingsSeen([argument("option")])
    script.watch = lambda trial: replace(
        quiet(
            trial, watched_s=100, recurring_s=0.1 * trial.resources.workers, checkpoint_s=0.1 * trial.resources.workers
        ),
        settings=seen,
        sites=rows,
    )
    *others, last = curve(script).points[1].fixes
    assert others and last.name == "setting"


def test_a_resumed_sweep_repeats_no_experiment_and_keeps_its_sites(curve):
    first = curve(Script([argument("detect_anomaly")], SLOWED))
    script = Script([argument("detect_anomaly")], SLOWED)
    assert curve(script).points[1].sites == first.points[1].sites != ()
    assert not script.ran


@pytest.mark.parametrize(
    "reset",
    [
        TimeResult("failed", "it crashed"),
        TimeResult("timeout", "it hung"),
        {"step_time_s": 0.094},
        {"step_time_s": 0.01, "samples_per_step": 4},
        {"step_time_s": 0.05, "precision": "bf16"},
        {"step_time_s": 0.05, "distinct_share": 0.5},
        {"step_time_s": 0.05, "loss": 1.01},
        {"step_time_s": 0.05, "weights": "[0.05, -0.1]"},
        {"step_time_s": 0.05, "loss": None, "weights": None},
    ],
)
def test_a_default_that_fails_gains_little_or_trains_otherwise_is_no_finding(curve, reset):
    script = Script([argument("option")], {"option": reset})
    assert [point.sites for point in curve(script).points] == [(), ()]
    assert 1 <= len(script.experiments) <= (8 if reset == {"step_time_s": 0.094} else 2)
    assert max(trial.resources.timeout_s for trial in script.experiments) < 12


def test_nothing_is_tried_where_nothing_is_suspect(curve):
    script = Script([argument("option", suspicion=0.02)], {"option": {"step_time_s": 0.01}})
    curve(script)
    assert not script.experiments


def test_nothing_is_tried_beyond_half_the_sweeps_own_time(curve):
    script = Script([argument("detect_anomaly")], SLOWED, watched_s=5, setup_s=60.0)
    curve(script)
    assert not script.experiments


@pytest.mark.parametrize(("step_s", "sites"), [(0.05, 1), (0.085, 0)])
def test_a_slow_start_leaves_one_trial_which_shows_only_a_large_gain(curve, step_s, sites):
    without = {"detect_anomaly": {"step_time_s": step_s}}
    script = Script([argument("detect_anomaly", debugging=True)], without, watched_s=5, setup_s=60.0)
    assert len(curve(script).points[1].sites) == sites
    assert all(trial.task.resets for trial in script.experiments)


def test_a_variable_is_taken_from_the_launcher_and_blamed_with_no_file(curve):
    name = "TORCH_DISTRIBUTED_DEBUG"
    text = f"{name}=DETAIL"
    variable = Setting(SettingKey("variable", "environment", name), name, text, Where(code=text), debugging=True)
    script = Script([replace(variable, suspicion=1, variable=name)], {name: {"step_time_s": 0.05}})
    [site] = curve(script).points[1].sites
    assert (site.file, site.kind, site.code, word(site.fix)) == (None, "environment", text, f"unset {name}")
    assert [trial.resources.env.get(name) for trial in script.experiments[:2]] == [UNSET, None]


def test_untrained_parameters_are_told_though_freezing_them_gains_nothing(curve):
    facts = {"part": "teacher", "parameters": 100, "share": 0.5, "other_parts": 0, "steps": 50}
    facts |= {"gets_gradients": False, "searches_graph": True}
    key = SettingKey("parameters", "model", "teacher")
    untrained = Setting(key, "requires_grad", "teacher", Where("train.py", 7, "..."), suspicion=1, facts=facts)
    [finding] = [each for each in curve(Script([untrained], {})).findings if each.kind == "unused_parameters"]
    assert word(finding.text).startswith("train.py:7 leaves `teacher` trainable: 100 parameters (50% of all) that got")
    assert "drop find_unused_parameters" in word(finding.text)


@pytest.mark.parametrize(("busy", "wait_s", "blamed"), [(1.95, 0.06, True), (0.4, 0.06, False), (1.95, 0.001, False)])
def test_too_few_cores_are_blamed_only_if_they_are_busy_and_training_waits(curve, busy, wait_s, blamed):
    use = CoreUse(busy, cores=2, processes=8, loader=Where("train.py", 3, "num_workers=3"))
    sites = curve(Script([], {}, core_use=use, data_wait_s=wait_s)).points[1].sites
    assert [(site.line, site.kind, site.saves_s) for site in sites] == [(3, "environment", 0.045)] * blamed


@pytest.mark.parametrize("noise", [0.005, 0.05, 0.2])
def test_noise_alone_seldom_passes_the_bar(noise):
    """Each experiment gets all its looks, without the first trial's screening, which only makes it stricter."""
    generator = random.Random(0)

    def trials(count):
        return [{"samples_per_s": math.exp(generator.gauss(0, noise))} for _ in range(count)]

    passed = 0
    for _ in range(500):
        reset, unchanged, own = trials(4), trials(4), trials(3)
        gains = [evidence.gain(reset[:rounds], unchanged[:rounds], own, chances=3) for rounds in range(2, 5)]
        passed += any(gain.low > 1 and gain.value >= 1.05 for gain in gains)
    assert passed <= 0.025 * 500


def test_weights_that_were_frozen_are_left_out_of_the_comparison():
    theirs = {"loss": 1.0, "weights": json.dumps([0.1, 0, 0, -0.2])}
    assert evidence.trains_the_same({"loss": 1.0, "weights": json.dumps([0.1, -0.2])}, theirs)
    assert not evidence.trains_the_same({"loss": 1.0, "weights": json.dumps([0.1])}, theirs)


def test_the_stored_warnings_of_a_fallback_are_recognised():

    notes = [Note("trial.nccl_tcp_inside_node"), Note("trial.nccl_tcp_despite_adapters", adapters=("mlx5_0",))]
    notes += [Note("trial.nccl_host_memory"), Note("trial.drifting")]
    assert [slow_transport(word(note)) for note in notes] == ["TCP", "TCP", "host memory", None]
