"""Runs the trials of one experiment after another, within a share of the time that the sweep itself took."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.analysis.ratios import Ratio
from orchestrator.results.parquet import Row
from orchestrator.results.schema import UNCHANGED
from orchestrator.results.store import Store
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.progress import Progress
from orchestrator.spec.launch import UNSET
from orchestrator.spec.note import Note
from orchestrator.spec.point import Point
from orchestrator.spec.setting import Setting
from orchestrator.sweep.model import Sweep
from orchestrator.tuning.experiments import evidence
from orchestrator.tuning.experiments.task import ExperimentTask

TIME_SHARE = 0.5
"""Of the time of the sweep's trials and profiles."""
FEWEST_ROUNDS, MOST_ROUNDS = 2, 4
_LOOKS = MOST_ROUNDS - FEWEST_ROUNDS + 1
"""The first round's interval counts only if time allows no second."""
LEAST_GAIN_OF_CHOICE = 1.1
"""An argument may be worth a few percent to the user, as a log or a progress bar is."""
LEAST_GAIN = 1.05
_START_S = 0.5
"""What a trial takes beside its set-up and its steps."""


class Lab:
    """Times jobs with one setting reset. A stored trial is never run again, so a resumed sweep goes on where it was."""

    def __init__(
        self, sweep: Sweep, store: Store, dispatcher: Dispatcher, progress: Progress, points: Sequence[Point]
    ) -> None:
        self._sweep = sweep
        self._store = store
        self._dispatcher = dispatcher
        self._progress = progress
        self._points = points
        point_ids = {point.id for point in points}
        stored = [row for row in store.experiments.rows() if row["fix_of"] in point_ids]
        self._rows: dict[tuple[str, str, int], Row] = {
            (row["fix_of"], row["fix"], row["repeat"]): row for row in stored
        }
        self._left_s = TIME_SHARE * _sweep_s(store, point_ids) - sum(row["trial_s"] for row in stored)
        self.untried: list[Setting] = []
        """The suspects for which no time was left."""

    def gain(self, point: Point, setting: Setting, suspects: int) -> Ratio | None:
        """Return what the point gains without a setting, or None unless that is sure, large, and the same training.

        One trial is compared with the sweep's own, and ends most experiments. If it looks faster, it is paired with a
        fresh trial of the unchanged job, round after round, until the interval settles it. `suspects` is how many
        settings are tried on this point.
        """
        own = [row for row in self._store.rows.values() if row["point_id"] == point.id and row["status"] == "ok"]
        least = LEAST_GAIN_OF_CHOICE if setting.may_change_training and setting.key.kind == "argument" else LEAST_GAIN
        usual_rate = statistics.median(row["samples_per_s"] for row in own)
        if not self._affords(point, setting, own, number=0, trials=2):
            return self._gain_in_one_trial(point, setting, own, _LOOKS * suspects)
        reset: list[Row] = []
        unchanged: list[Row] = []
        found = None
        for number in range(MOST_ROUNDS):
            if not self._affords(point, setting, own, number, trials=2):
                break
            ours = self._trial(point, setting, number, own, is_reset=True)
            if ours["status"] != "ok" or (not number and ours["samples_per_s"] < math.sqrt(least) * usual_rate):
                return None
            theirs = self._trial(point, setting, number, own, is_reset=False)
            if theirs["status"] != "ok" or not evidence.does_the_same_work(ours, theirs):
                return None
            if setting.may_change_training and not evidence.trains_the_same(ours, theirs):
                return None
            reset.append(ours)
            unchanged.append(theirs)

            ratio = evidence.gain(reset, unchanged, own, chances=_LOOKS * suspects)
            found = ratio if ratio.value >= least and (ratio.low or 0) > 1 else None
            if ratio.value < math.sqrt(least) or (found and len(reset) >= FEWEST_ROUNDS):
                break
        return found

    def _gain_in_one_trial(self, point: Point, setting: Setting, own: Sequence[Row], chances: int) -> Ratio | None:
        """Compare one trial with the sweep's own, for a job that is slow to start. Only a large gain shows so.

        The sweep's trials are not seeded, so this will not do for a setting that may change training.
        """
        if setting.may_change_training or not self._affords(point, setting, own, number=0, trials=1):
            self.untried.append(setting)
            return None
        ours = self._trial(point, setting, 0, own, is_reset=True)
        if ours["status"] != "ok" or not evidence.does_the_same_work(ours, own[0]):
            return None
        fastest = max(own, key=lambda row: row["samples_per_s"])
        ratio = evidence.gain([ours], [fastest], own, chances)
        return ratio if (ratio.low or 0) > 1 else None

    def _affords(self, point: Point, setting: Setting, own: Sequence[Row], number: int, trials: int) -> bool:
        """Return whether there is time for the first so many trials of a round. Stored ones take none."""
        arms = _arms(setting)[:trials]
        missing = sum((point.id, arm, number) not in self._rows for arm in arms)
        return not missing or self._left_s >= missing * self._trial_s(point, own)

    def _trial_s(self, point: Point, own: Sequence[Row]) -> float:
        """Return how long a trial will take: as long as the point's earlier experiments, or its own up to a window."""
        earlier_s = [row["trial_s"] for key, row in self._rows.items() if key[0] == point.id and row["status"] == "ok"]
        if earlier_s:
            return float(min(earlier_s))
        row = own[0]
        return float(
            _START_S + (row.get("setup_s") or 0) + (row.get("warmup_s") or 0) + row["steps"] * row["step_time_s"]
        )

    def _trial(self, point: Point, setting: Setting, number: int, own: Sequence[Row], is_reset: bool) -> Row:
        """Return the row of one arm's trial in one round, after running it if it is not stored."""
        arm = _arms(setting)[0 if is_reset else 1]
        if (point.id, arm, number) in self._rows:
            return self._rows[point.id, arm, number]
        if is_reset and not number:
            self._progress.say(Note("settings.trying", setting=setting.text, workers=point.workers))

        tried = point
        if is_reset and setting.variable:  # A library reads it at import, so it needs its own launcher.
            tried = point.changed(env=point.env | {setting.variable: UNSET})
            self._dispatcher.use_for([*self._points, tried])
        profile = self._store.profile(point) or {}
        task = ExperimentTask(
            seconds=self._sweep.seconds,
            warm_up_steps=profile.get("settled_steps", 0),
            resets=(setting.key,) if is_reset else (),
        )
        usual_s = self._trial_s(point, own)
        timeout_s = min(self._sweep.timeout, 2 * usual_s + 10, max(self._left_s, 1.5 * usual_s))

        self._progress.expect(1)
        began = time.monotonic()
        trial = self._dispatcher.time(tried, task, timeout_s=timeout_s)
        trial_s = max(time.monotonic() - began, trial.trial_s or 0)
        self._left_s -= trial_s
        trial = replace(trial, repeat=number, trial_s=trial_s, is_script=bool(self._sweep.script))
        row = replace(trial, fix=arm, fix_of=point.id).columns(self._store.word)
        self._store.experiments.append([row])
        self._rows[point.id, arm, number] = row
        self._progress.finished(replace(trial, fix=f"without {setting.text}" if is_reset else UNCHANGED))
        return row


def _arms(setting: Setting) -> tuple[str, str]:
    """Return the stored names of an experiment's two arms: without the setting, and unchanged."""
    return str(setting.key), f"{UNCHANGED} {setting.key}"


def _sweep_s(store: Store, point_ids: set[str]) -> float:
    """Return the time of these points' trials and profiles. A profile takes as long to start as a trial does."""
    trials = [row for row in store.rows.values() if row["point_id"] in point_ids]
    setups_s = {row["point_id"]: row["setup_s"] for row in trials if row.get("setup_s")}
    profiles = [row for row in store.whole_runs.rows() if row["point_id"] in point_ids]
    profiles_s = sum(row["watched_s"] + setups_s.get(row["point_id"], 0) for row in profiles)
    return float(profiles_s + sum(row.get("trial_s") or 0 for row in trials))
