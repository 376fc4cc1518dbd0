from dataclasses import replace

import pytest

from orchestrator.analysis.advice import Goal
from orchestrator.analysis.answers import Fix
from orchestrator.diagnosis.summarize import summarize
from orchestrator.report import terminal
from orchestrator.results.tables import Tables
from tests.report.sweeps import frame, sweep, trial, with_failure


@pytest.fixture
def said(capsys):
    def lines(tables, goal=None, verbose=True):
        terminal.show(summarize(tables) if isinstance(tables, Tables) else tables, goal, verbose=verbose)
        return [line.rstrip() for line in capsys.readouterr().out.splitlines()]

    return lines


def test_the_verdict_gives_the_action_the_figure_and_the_reason(said):
    heading, baseline, figure, why, *_ = said(sweep())
    assert heading == "mlp, size 256, 32 per worker, torch-ddp:  use 1 worker"
    assert baseline.startswith("  1 worker: 7,")
    assert figure.startswith("  2 workers are slower: 0.59x (0.5")  # 2 x 4.2 ms / 14.2 ms
    assert why.startswith("    why: all-reducing 5.3 MB of gradients adds 10 ms")


def test_a_job_that_scales_but_waits_for_data_is_told_so_first(said):
    heading, first, *_ = said(sweep(wait_s=0.2))
    assert heading.endswith("speed up data loading first; use 2 workers")
    assert "waits for data" in first


def test_one_worker_alone_tells_its_rate_and_its_wait(said):
    heading, point, *_ = said(sweep(places=((1, 1),), batches=(290,), wait_s=0.01))
    assert "no verdict on scaling" in heading
    assert point.endswith("40 ms a step, 25% of it waiting for data")


def test_placements_are_named_and_a_fall_shows(said):
    text = "\n".join(
        said(Tables(frame([trial(1, 100), trial(4, 380), trial(4, 150, nodes=2), trial(8, 190, nodes=2)])))
    )
    assert "use 4 workers on 1 node" in text
    assert "4 workers on 2 nodes are faster: 1.50x" in text
    assert "0.50x against 4 workers" in text


@pytest.mark.parametrize("on_two", [(80, 170, 400), (30, 70, 200)], ids=["seems faster", "seems slower"])
def test_an_open_verdict_is_not_given_as_settled(said, on_two):
    rows = [trial(n, rate, repeat=r) for r, two in enumerate(on_two) for n, rate in ((1, 100), (2, two))]
    assert said(Tables(frame(rows)))[0].endswith("use 1 worker for now")


def test_an_efficiency_within_noise_of_the_bar_is_not_given_as_settled(said):
    rows = [trial(n, rate, repeat=r) for r, two in enumerate((128, 136, 144)) for n, rate in ((1, 100), (2, two))]
    heading, _, point, *_ = said(Tables(frame(rows)))
    assert heading.endswith("use 1 worker for now")
    assert point.endswith("68% efficient (within noise of the 70% asked for)")


def test_a_third_of_a_step_spent_on_input_gets_advice(said):
    lines = said(sweep(batches=(1990,), wait_s=0.1))
    assert lines[0].endswith(":  use 2 workers")
    assert any("With data at hand" in line and "1.5x as fast" in line for line in lines)


def test_only_a_measured_gain_is_called_a_fix(said):
    fixes = (
        Fix("untried", "Guess.", False, flags="--set a=1"),
        Fix("useless", "Fiddle.", False, flags="--set b=1", gain=1.0, gain_low=0.98, gain_high=1.02, verdict="same"),
        Fix("good", "Accumulate.", True, ("c: [4]",), "--set c=4", ("x[0] = 1",), 1.8, 1.7, 1.9, "faster"),
    )
    summary = summarize(sweep())
    one, two = summary.curves[0].points
    curve = replace(summary.curves[0], points=(one, replace(two, fixes=fixes)))
    lines = [line.strip() for line in said(replace(summary, curves=(curve,)))]
    start = lines.index("fix, 1.80x (1.70 to 1.90) (measured; changes the optimisation): accumulate")
    assert lines[start + 2 : start + 7 : 2] == ["c: [4]", "--set c=4", "x[0] = 1"]
    assert "useless made no difference: 1.00x (0.98 to 1.02)" in lines
    assert "try (not measured): guess" in lines
    assert "--set b=1" not in lines


def test_dozens_of_curves_get_a_row_each_with_only_the_settings_that_differ(said):
    lines = said(sweep(batches=(8, 32, 128, 512), sizes=range(128, 1408, 128)))
    rows = [line for line in lines if line.startswith("  size") and " 2 at " in line]
    assert lines[0] == "made-up: 40 curves (mlp, torch-ddp)"
    assert len(rows) == 40
    assert rows[0].startswith("  size 128, 8 per worker  ")
    assert len(lines) < 100


def test_a_missed_deadline_and_an_impossible_batch_are_said(said):
    assert "    nothing measured meets the deadline of 60 s" in said(sweep(), Goal(samples=1e9, deadline_s=60))
    assert "  nothing measured has a global batch of 4 or less" in said(sweep(), Goal(max_global_batch=4))


def test_users_text_stays_text(capsys):
    tables = with_failure(sweep(workload="[bold]net[/x] :smile:\x1b[2J"), "[red]boom\x1b[31m")
    terminal.show(summarize(tables), verbose=True)
    out, err = capsys.readouterr()
    assert out.startswith("[bold]net[/x] :smile:")
    assert "64 workers: failed" in out
    assert "[red]boom" in err
    assert "\x1b" not in out + err


def test_a_narrow_terminal_gets_rows_as_paragraphs(said, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("TERM", "xterm")
    lines = said(sweep(batches=(8, 32, 128, 512), sizes=(128, 256)))
    assert lines[1] == "  size 128, 8 per worker"
    assert lines[2].startswith("    use: 1 worker; throughput: ")


def test_by_default_it_is_a_sentence_a_table_and_the_next_step(said):
    sentence, header, one, two, _, where, why, _, heading, step, flag = said(sweep(), verbose=False)
    assert sentence == "Verdict: use 1 worker.  (mlp, size 256, 32 per worker, torch-ddp)"
    assert header.split() == ["workers", "throughput", "speed-up", "efficiency", "verdict", "why"]
    assert "baseline" in one and "0.59x" in two and two.endswith("slower    gradient sync")
    assert (where, heading) == ("2 workers:", "Next") and "all-reducing 5.3 MB" in why
    assert step.startswith("  try (not measured") and flag.startswith("    --set ")


def test_any_number_of_curves_fits_thirty_lines(said):
    lines = said(sweep(batches=(8, 32, 128, 512), sizes=range(128, 1408, 128)), verbose=False)
    assert " of 40 curves" in lines[0] and len(lines) <= 30


def test_notes_are_no_warnings_and_nothing_comes_twice(capsys):
    rows = [trial(n, 100 * n, warnings=f"It counted {n} samples.", notes="It was intercepted.") for n in (1, 2, 4)]
    terminal.show(summarize(Tables(frame(rows))))
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if "It " in line] == ["warning: It counted 4 samples.", "note: It was intercepted."]


def test_an_open_verdict_that_cannot_change_the_advice_asks_for_no_repeats(said):
    rows = [trial(n, rate, repeat=r) for r, two in enumerate((98, 104, 110)) for n, rate in ((1, 100), (2, two))]
    text = "\n".join(said(Tables(frame(rows)), verbose=False))
    assert text.startswith("Verdict: use 1 worker.") and "inconclusive" in text
    assert "repeats" not in text and "`watch`" not in text


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize(("line", "name"), [("torchrun train.py", "train.py"), ("trl sft", "trl sft --option")])
def test_a_long_launch_line_is_cut_short(said, line, name, verbose):
    rows = [trial(n, 100 * n, workload=line + " --option value" * 20) for n in (1, 2)]
    first = said(Tables(frame(rows)), verbose=verbose)[0]
    assert name in first and len(first) < 120


@pytest.mark.parametrize("verbose", [False, True])
def test_a_disturbed_machine_is_warned_of_once_and_never_called_quiet(capsys, verbose):
    rows = [trial(1, 100, disturbance="other processes (1 core)"), trial(2, 200, retakes=1)]
    terminal.show(summarize(Tables(frame(rows))), verbose=verbose)
    text = "".join(capsys.readouterr())
    assert text.count("The machine was disturbed in") == 1 and "quiet" not in text
