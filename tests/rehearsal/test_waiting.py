"""Rehearsed ranks wait for the slowest of as many draws from rank 0's steps."""

import numpy as np
import pytest

from orchestrator.rehearsal.waiting import wait_for_slowest, with_waiting
from orchestrator.spec.result import Measurements, StepRow, TimeResult, WindowRow


@pytest.mark.parametrize("replicas", [1, 2, 8, 64])
def test_uniform_steps_wait_as_long_as_order_statistics_say(replicas):
    steps_s = np.random.default_rng(0).uniform(0.02, 0.08, 400)
    expected_s = 0.06 * (replicas / (replicas + 1) - 1 / 2)
    assert wait_for_slowest(steps_s, replicas).seconds == pytest.approx(expected_s, rel=0.1)


def test_work_that_all_ranks_do_in_the_same_step_makes_none_wait():
    steps_s = np.random.default_rng(0).normal(0.05, 0.0002, 20) + 0.04 * (np.arange(20) % 5 == 0)
    assert wait_for_slowest(steps_s, 64).seconds < 0.001


def test_one_stall_only_widens_the_interval():
    wait = wait_for_slowest([0.05] * 12 + [0.15] + [0.05] * 7, 64)
    assert wait.seconds == pytest.approx(0) and wait.error_s > 0.08


def test_the_wait_slows_the_trial_and_is_no_part_of_a_ranks_own_pace():
    times_s = np.random.default_rng(1).permutation([0.1, 0.3] * 20)
    steps = [StepRow(0, index, False, time_s, None, 1) for index, time_s in enumerate(times_s)]
    windows = [WindowRow(name, 0, "a", 10, 0.2, None, 0.2) for name in ("replay", "apart_replay", "solo")]
    measured = Measurements(samples_per_s=320, step_time_s=0.2, steps=40, samples_per_step=64, replicas=64)
    result = with_waiting(TimeResult("ok", measured=measured, steps=steps, diagnostics=windows))
    assert (result.measured.step_time_s, result.measured.samples_per_s) == pytest.approx((0.3, 64 / 0.3))
    assert [row.step_time_s for row in result.diagnostics] == pytest.approx([0.3, 0.2, 0.2])
    assert [row.slowest_step_time_s for row in result.diagnostics] == pytest.approx([0.3, 0.3, 0.2])
