"""What the hooks take for a sample, and for generation, in the loops of `scripts/loops.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TWO_EPOCHS = [6, 6, 6, 2] * 2
EVERY_THIRD = [True, False, False] * 3


@pytest.fixture(scope="module")
def seen():
    """Gives one field of each of a loop's steps."""
    script = Path(__file__).parent / "scripts" / "loops.py"
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, env=one_thread)
    assert ended.returncode == 0, ended.stderr
    loops = json.loads(ended.stdout.splitlines()[-1])

    def column(loop, field):
        assert isinstance(loops[loop], list), loops[loop]
        return [step[field] for step in loops[loop]]

    return column


@pytest.mark.parametrize(
    ("loop", "samples"),
    [
        ("pairs", TWO_EPOCHS),
        ("pairs_from_persistent_workers", TWO_EPOCHS),
        ("pairs_fetched_ahead", TWO_EPOCHS),
        ("pairs_with_a_reference_model", TWO_EPOCHS),
        ("pairs_with_three_teachers", TWO_EPOCHS),
        ("pairs_after_a_pass_for_statistics", TWO_EPOCHS),
        ("pairs_with_validation", TWO_EPOCHS),
        ("pairs_with_accumulation", [6, 6, 6, 2]),
        ("two_passes_over_one_batch", TWO_EPOCHS),
        ("two_loaders_joined", [7] * 4),
        ("two_loaders_in_one_backward_pass", [7] * 4),
        ("two_loaders_with_two_views_of_one", [7] * 4),
        ("packed_by_the_loader", TWO_EPOCHS),
        ("packed_in_the_loop", TWO_EPOCHS),
        ("packed_to_a_token_budget", [9, 5, 4, 2]),
        ("graphs", TWO_EPOCHS),
        ("nodes_of_graphs", TWO_EPOCHS),
        ("every_other_batch", [2] * 5),
    ],
)
def test_a_sample_is_what_the_sampler_handed_out(seen, loop, samples):
    assert seen(loop, "samples") == samples
    assert set(seen(loop, "basis")) == {"sampler"}
    assert not any(seen(loop, "generated"))


@pytest.mark.parametrize(
    ("loop", "rows", "basis"),
    [
        ("a_ranks_slice", 1, "rows"),
        ("no_batching", 5, "rows"),
        ("a_loader_only_for_validation", 12, "rows"),
        ("batches_made_by_the_data_set", 5, "unsure"),
        ("batches_joined_in_the_loop", 4, "unsure"),
    ],
)
def test_rows_count_where_the_sampler_does_not_tell(seen, loop, rows, basis):
    assert set(seen(loop, "samples")[1:]) == {rows}
    assert seen(loop, "basis")[-1] == basis


@pytest.mark.parametrize(
    "loop",
    [
        "rollouts",
        "rollouts_in_eval_mode",
        "rollouts_that_begin_before_the_loop",
        "rollouts_through_a_loader",
        "completions_of_prompts",
    ],
)
def test_passes_that_make_the_training_data_are_generation(seen, loop):
    assert seen(loop, "generated") == EVERY_THIRD
    assert seen(loop, "samples")[3:] == [4] * 6
    assert not any(seen(loop, "inferred")[4:])


def test_data_that_was_generated_only_once_is_counted_by_its_sampler(seen):
    assert seen("pairs_with_targets_made_once", "samples")[4:] == [6, 6, 6, 2]


def test_test_episodes_are_told_from_rollouts_by_the_same_function(seen):
    assert seen("rollouts_and_test_episodes", "generated") == EVERY_THIRD
    assert seen("rollouts_and_test_episodes", "inferred") == EVERY_THIRD


@pytest.mark.parametrize(
    "loop",
    [
        "validation_first",
        "validation_on_the_training_tensor",
        "validation_on_the_training_loader",
        "validation_on_windows_of_the_training_text",
    ],
)
def test_validation_before_the_first_step_is_not_generation(seen, loop):
    assert not any(seen(loop, "generated")[1:])
    assert seen(loop, "inferred") == EVERY_THIRD


@pytest.mark.parametrize(
    "loop",
    [
        "a_long_validation_first",
        "outputs_in_containers_of_their_own",
        "a_traced_model_and_a_saved_output",
        "an_installed_trainer_that_deletes_its_checkpoint",
    ],
)
def test_the_hooks_change_keep_and_print_nothing(seen, loop):
    assert seen(loop, "samples") == [20]


def test_steps_go_on_after_an_update_that_raised(seen):
    assert seen("an_update_that_ran_out_of_memory", "samples") == [40, 20, 20, 20]


def test_a_further_update_on_a_batch_adds_no_samples_and_accumulation_does(seen):
    assert seen("an_actor_updated_twice_in_every_second_step", "samples") == [4] * 6
    assert seen("accumulating_on_one_tensor", "samples") == [40] * 3


def test_an_optimizer_for_each_weight_makes_one_step(seen):
    assert seen("an_optimizer_for_each_weight", "samples") == [20] * 5
