"""Sites, their fixes and the call tree, from stored rows that are made up. A step computes for 100 ms."""

import json
from dataclasses import replace

import pytest

from orchestrator.analysis.advice import Goal
from orchestrator.api.results import Results
from orchestrator.diagnosis.changes import without_refuted
from orchestrator.diagnosis.merging import merged
from orchestrator.diagnosis.summarize import summarize
from orchestrator.report.flames import flame_graphs
from orchestrator.report.glance import glance
from orchestrator.report.page import page
from orchestrator.report.pictures import Pictures
from orchestrator.report.wording import word
from orchestrator.results import blame
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.spec.line_count import LineCount, Operand
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site
from tests.simulate import WINDOWS, Step, frame, point, simulate

MAIN = Frame("main", "train.py", 1, False)
LOADER = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "pin_memory": False}


def line(number, kind, time_s=0.0, **more):
    return {"file": "train.py", "line": number, "code": "...", "kind": kind, "time_s": time_s} | more


def at(number):
    return ("train.py", number)


def stored(steps, lines, counts=lambda _: (), stacks=lambda _: [Stack((MAIN,), "forward", 0.1)]):
    """Return the tables of a sweep. Each argument gives its part by the number of workers."""
    points = [point(workers) for workers in steps]
    tables = simulate(points, lambda one: steps[one.workers], windows=WINDOWS, noise=0, drift=0)
    rows = {"whole_run": [], "sites": [], "line_counts": [], "stacks": []}
    for one in points:
        run = {"point_id": one.id, "watched_steps": 200, "step_time_s": steps[one.workers].train, "recurring_s": 0}
        rows["whole_run"].append(run)
        rows["sites"] += [row | {"point_id": one.id} for row in lines(one.workers)]
        rows["line_counts"] += [blame.count_row(one.id, count) for count in counts(one.workers)]
        rows["stacks"] += [blame.stack_row(one.id, stack) for stack in stacks(one.workers)]
    link = {"device": "cpu", "transport": "gloo", "workers": 2, "nodes": 1, "message_bytes": 1000, "all_reduce_s": 2e-4}
    frames = {name: frame(its_rows, name) for name, its_rows in rows.items()}
    return replace(tables, whole_runs=frames.pop("whole_run"), links=frame([link], "links"), **frames)


def largest(tables):
    return summarize(tables).curves[0].points[-1]


def gathered_scores(repeated):
    """Lines 3 and 4 make the columns and rows of a matrix that line 5 works on. Line 9 runs backward."""

    def counts(workers):
        rows = 8 * workers if repeated else 8
        return [
            LineCount(at(3), None, 1, (Operand("columns", 8, None),), gathers=workers > 1),
            LineCount(at(4), None, 1, (Operand("rows", 8, None),), gathers=repeated and workers > 1),
            LineCount(
                at(5),
                None,
                1,
                (Operand("rows", rows, at(4)), Operand("columns", 8 * workers, at(3))),
                repeated=repeated,
            ),
        ]

    def lines(workers):
        work_s = 0.02 * workers ** (2 if repeated else 1)
        sync = [line(9, "collective", operation="DDP", calls=1, bytes=1000)] if workers > 1 else []
        return [line(1, "compute", 0.06), line(5, "compute", work_s), line(9, "backward", work_s), *sync]

    return stored({1: Step(0.1), 2: Step(0.22 if repeated else 0.14)}, lines, counts)


def test_work_that_every_rank_repeats_is_named_at_the_gather_after_which_no_rank_has_its_own():
    two = largest(gathered_scores(repeated=True))
    assert [site.line for site in two.sites[:2]] == [4, 3]
    assert (two.sites[0].lost_s, two.sites[0].saves_s) == pytest.approx((0.12, 0.08))
    assert "every rank then repeats the same work in train.py:5" in word(two.sites[0].what)
    assert "do not gather `rows`" in word(two.sites[0].fix)


def test_growth_is_the_cause_and_is_no_longer_unexplained():
    tables = gathered_scores(repeated=False)
    assert [site.line for site in largest(tables).sites if site.kind == "growing_work"] == [3]
    two = Results(tables).summary().to_json()["curves"][0]["points"][1]
    assert two["causes"] == ["growing_work"]
    assert (two["lost_s"]["growing_work"], two["lost_s"]["unexplained"]) == pytest.approx((0.04, 0), abs=1e-6)
    assert two["ideal_step_time_s"] + sum(two["lost_s"].values()) == pytest.approx(two["step_time_s"])
    assert "could not be placed" not in str(two["evidence"])


def test_no_remedy_for_a_small_cause_is_offered_beside_growth():
    steps = {1: Step(0.1), 2: Step(0.2, communication=0.015)}
    two = largest(stored(steps, lambda workers: [line(5, "compute", 0.1 * workers)]))
    assert (two.causes, two.fixes) == (("growing_work", "communication"), ())


def test_a_batch_that_is_larger_by_chance_is_no_growth():
    def counts(workers):
        return [LineCount(at(5), None, 1, (Operand("tokens", {1: 100, 2: 187}[workers], None),))]

    tables = stored(
        {1: Step(0.1), 2: Step(0.1, contention=0.06)}, lambda n: [line(5, "compute", 0.04 + 0.06 * n)], counts
    )
    assert [(site.kind, site.fix.code) for site in largest(tables).sites] == [("compute", "changes.share_less")]


def test_samples_that_every_rank_decodes_are_named_at_the_outermost_line_that_runs_more_often():
    def counts(workers):
        return [LineCount(at(9), None, 1), LineCount(at(7), at(9), 16 * workers), LineCount(at(2), at(7), 16 * workers)]

    steps = {workers: Step(0.1, input=0.04 * workers) for workers in (1, 2)}
    first, second = largest(stored(steps, lambda n: [line(2, "input", 0.04 * n, stage="decoding")], counts)).sites
    assert (first.line, first.fix.code, second.line) == (7, "changes.shard_first", 2)


@pytest.mark.parametrize(("calls", "lost_s"), [(1, 2e-4), (100, 0.05)])
def test_a_collective_answers_for_little_more_than_its_bare_time(calls, lost_s):
    def lines(workers):
        sync = [line(4, "sync", 0.05), line(4, "collective", operation="all_reduce", calls=calls, bytes=1000 * calls)]
        return [line(1, "compute", 0.1), *(sync if workers > 1 else [])]

    [site] = largest(stored({1: Step(0.1), 2: Step(0.1, communication=0.05)}, lines)).sites
    assert (site.lost_s, site.saves_s) == pytest.approx((lost_s, lost_s))


def test_a_sync_on_every_micro_batch_is_waste_on_the_baseline_too():
    lines = [line(4, "backward", 0.09), line(4, "collective", operation="DDP", calls=4, bytes=4 * 100_000)]
    [site] = largest(stored({2: Step(0.1)}, lambda _: lines)).sites
    assert (site.kind, site.lost_s, site.saves_s) == ("no_sync", 0, pytest.approx(3 * 0.02))


def test_a_sync_on_every_micro_batch_is_told_even_if_no_link_was_timed():
    lines = [line(4, "backward", 0.09), line(4, "collective", operation="DDP", calls=4, bytes=4 * 100_000)]
    tables = stored({2: Step(0.1)}, lambda _: lines)
    summary = summarize(replace(tables, links=tables.links[:0]))
    assert glance(summary, Goal()).sentence.endswith("; it syncs gradients on every micro-batch.")
    [curve] = summary.curves
    [finding] = [finding for finding in curve.findings if finding.kind == "repeated_sync"]
    assert word(finding.text).startswith("train.py:4 all-reduces 100 kB on each of 4 micro-batches, and holds 90%")


def test_a_broadcast_of_buffers_is_not_taken_for_gradient_sync():
    def lines(workers):
        return [line(4, "sync", 0.05 * (workers - 1), stage="buffers"), line(2, "setting", operation="backward")]

    two = largest(stored({1: Step(0.1), 2: Step(0.1, communication=0.05)}, lines))
    assert (two.sites[0].line, two.sites[0].fix.code, two.fixes) == (2, "changes.keep_buffers", ())
    assert "broadcast the model's buffers" in word(two.evidence[0])


def loading(stage, grows=False, **loader):
    def lines(workers):
        setting = line(8, "setting", operation="input", facts=json.dumps(LOADER | loader))
        return [line(2, "input", steps[workers].input, stage=stage), setting]

    steps = {workers: Step(0.1, input=0.2 * (workers if grows else 1)) for workers in (1, 2)}
    return largest(stored(steps, lines))


@pytest.mark.parametrize(
    ("stage", "settings", "change", "more_workers"),
    [
        ("decoding", {}, "more_loader_workers", True),
        ("decoding", {"grows": True}, "more_cores", False),
        ("sampler", {}, "cheaper_sampler", False),
        ("storage", {"num_workers": 4}, "faster_storage", False),
        ("storage", {"grows": True}, "unshare_storage", False),
        ("collating", {"num_workers": 4}, "cheaper_collate", False),
    ],
)
def test_the_advice_for_slow_loading_follows_its_stage(stage, settings, change, more_workers):
    two = loading(stage, **settings)
    assert two.sites[0].fix.code == f"changes.{change}"
    assert ("loader_workers" in [fix.name for fix in two.fixes]) == more_workers


def test_advice_that_the_script_follows_is_not_given():
    advice = {fix.name: word(fix.advice) for fix in loading("decoding", num_workers=4, persistent_workers=True).fixes}
    assert "persistent_workers" not in advice
    assert "8 at a time" in advice["loader_workers"]


def test_a_fix_that_a_trial_has_refuted_gives_way_to_the_next():
    site = loading("decoding").sites[0]
    assert without_refuted(site, {"loader_workers"}).fix == Note("changes.decode_once")
    assert without_refuted(site, {"compression"}) == site


def wasteful(*workers):
    """Every rank spends 40 ms in a library that line 6 calls."""
    logging = (MAIN._replace(line=6), Frame("<script>log", "tracker/run.py", 3, True))
    stacks = [Stack((MAIN,), "forward", 0.02), Stack((MAIN._replace(line=2),), "backward", 0.025)]
    stacks.append(Stack(logging, "other", 0.055))
    lines = [line(1, "compute", 0.02), line(2, "backward", 0.025), line(6, "compute", 0.055, stage="overhead")]
    return stored(dict.fromkeys(workers, Step(0.1)), lambda _: lines, stacks=lambda _: stacks)


@pytest.mark.parametrize("workers", [(1,), (1, 2)])
def test_waste_that_scales_well_is_told_with_its_line_on_one_worker_too(workers):
    summary = summarize(wasteful(*workers))
    for found in summary.curves[0].points:
        assert [(site.line, site.lost_s, site.saves_s) for site in found.sites] == [(6, 0, pytest.approx(0.055))]
        assert sum(found.phases.values()) == pytest.approx(found.step_time_s)
    answer = glance(summary, Goal())
    assert answer.sentence.endswith("train.py:6 costs 55% of the run.")
    said = " ".join(text.text for text in answer.why)
    assert all(part in said for part in ("other 55%", "fix: do this less often", "log of tracker/run.py (55%)"))


def test_gradient_sync_that_hides_in_the_backward_pass_is_its_own_phase():
    def stacks(workers):
        return [Stack((MAIN,), "forward", 0.04), Stack((MAIN,), "backward", 0.06 + 0.03 * (workers - 1))]

    two = largest(stored({1: Step(0.1), 2: Step(0.1, communication=0.03)}, lambda _: [], stacks=stacks))
    assert (two.phases["backward"], two.phases["sync"]) == pytest.approx((0.06, 0.03))


def test_an_experiment_takes_a_line_from_the_samples_and_needs_no_file():
    tables = wasteful(1)
    what = Note("sites.threads")
    found = [Site("train.py", 6, "...", 0, what, 0.03, "setting", "experiment", 0.03, Note("changes.less_often"))]
    found.append(Site(None, None, "DEBUG=1", 0, what, 0.04, "environment", "experiment", 0.04))
    rows = [blame.site_row(tables.trials["point_id"][0], site, word) for site in found]
    tables = replace(tables, blamed=frame(rows, "blamed"))
    assert [(site.place, site.kind) for site in largest(tables).sites] == [
        ("", "environment"),
        ("train.py:6", "setting"),
    ]
    assert "DEBUG=1" in page(tables, summarize(tables), Goal(), Pictures([]))


def test_an_experiment_on_steady_steps_leaves_the_work_between_them_on_its_line():
    restarts = Site("train.py", 6, "...", 0, Note("sites.threads"), 0.06, "loader_start", saves_s=0.06)
    setting = replace(restarts, kind="setting", source="experiment", saves_s=0.01)
    assert merged([setting, restarts]) == (restarts, setting)


def test_the_flame_graphs_share_one_scale_of_time():
    def stacks(workers):
        return [Stack((MAIN,), "forward", 0.1), Stack((MAIN._replace(line=2),), "sync", 0.1 * (workers - 1))]

    tables = stored({1: Step(0.1), 2: Step(0.1, communication=0.1)}, lambda _: [], stacks=stacks)
    [graphs] = flame_graphs(tables, summarize(tables))
    boxes = [{box.label: (box.x, box.width) for box in flame.boxes if box.users} for flame in graphs.flames]
    assert boxes == [{"train.py:1 main": (0, 280)}, {"train.py:1 main": (0, 280), "train.py:2 main": (280, 280)}]


def test_a_functions_name_stays_text_in_the_flame_graph():
    tables = wasteful(1, 2)
    html = page(tables, summarize(tables), Goal(), Pictures([]))
    assert html.count('class="flame"') == 2
    assert "&lt;script&gt;log tracker/run.py: 55 ms, 55%" in html and "<script>" not in html
