"""Timings from public bug reports and forum threads, through the command."""

import io
import json
import sys

import pytest

from orchestrator.cli.main import main


@pytest.fixture
def analyze(tmp_path, monkeypatch, capsys):
    def run(text, *flags, source=None):
        (tmp_path / "t.csv").write_text(text.replace(" // ", "\n"))
        monkeypatch.setattr(sys, "argv", ["orchestrator", "analyze", source or str(tmp_path / "t.csv"), *flags])
        with pytest.raises(SystemExit) as exited:
            main()
        out, err = capsys.readouterr()
        assert not exited.value.code, err
        return json.loads(out) if "--json" in flags else out

    return run


def speedups(curve):
    return [point["speedup"] for point in curve["points"][1:]]


@pytest.mark.parametrize(
    ("text", "flags", "expected", "verdict"),
    [
        ("gpus,batch per GPU,time per step // 1,32,0:00:0.789 // 4,32,0:00:1.390", [], [2.27], "faster"),
        ("gpus,speed // 1,1.25 it/s // 2,1.58 s/it", ["--batch-is", "per-worker"], [1.01], "same"),
        ("GPU count,time per full pass (s) // 1,910 // 2,924 // 4,964", [], [0.98, 0.94], "slower"),
        ("gpus,nodes,total time // 8,1,36:33 // 16,2,1:45:49", [], [0.35], "slower"),
        ("nodes,samples/s // 1,21.7 // 2,40.8 // 4,74.41", [], [1.88, 3.43], "faster"),
        ("workers,img/s // 4,58.17 // 16,39.22", [], [0.67], "slower"),
        ("gpus,nodes,samples/s // 3,1,50.3 // 3,3,21.6", [], [0.43], "slower"),
        ("gpus,time for 100 full passes // 1,63 s // 2,100 s", [], [0.63], "slower"),
        (
            "gpus,minutes per epoch // 1,25 // 2,40 // 3,50 // 4,70",
            ["--epoch-is", "steps"],
            [1.25, 1.5, 1.43],
            "faster",
        ),
        ("gpus,global batch,seconds // 1,100000000,0.7662 // 2,100000000,0.6438", [], [1.19], "faster"),
    ],
)
def test_right_answers(analyze, text, flags, expected, verdict):
    (curve,) = analyze(text, "--json", *flags)["curves"]
    assert speedups(curve) == pytest.approx(expected, abs=0.005)
    assert curve["points"][-1]["verdict"] == verdict
    assert curve["points"][-1]["speedup_low"] is None
    if verdict != "faster":
        assert curve["recommended_workers"] == curve["baseline_workers"]


def test_one_row_lies_on_a_weak_and_a_strong_curve(analyze):
    curves = analyze("gpus,global batch,step time // 1,1,254 ms // 1,2,399 ms // 2,2,370 ms", "--json")["curves"]
    assert {curve["scaling"]: round(speedups(curve)[0], 2) for curve in curves} == {"strong": 1.08, "weak": 1.37}


def test_scaling_by_nodes_says_nodes(analyze):
    assert "4 nodes" in analyze("nodes,samples/s // 1,21.7 // 2,40.8 // 4,74.41")


def test_an_epoch_is_shown_both_ways(analyze):
    text = "gpus,global batch,time per epoch // 1,8,7m // 2,16,14m // 4,32,18m"
    dataset, steps = analyze(text).split("With --epoch-is dataset")[1].split("With --epoch-is steps")
    assert "0.50x" in dataset and "0.39x" in dataset
    assert "1.00x" in steps and "1.56x" in steps


def test_a_table_can_be_piped_in(analyze, monkeypatch):
    table = b"| GPUs | img/s |\n|---|---|\n| 1 | 1,480 |\n| 2 | ~2.96k |\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(table)))
    assert speedups(analyze("", "--json", source="-")["curves"][0]) == [2]
