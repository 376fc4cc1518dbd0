import json
import sys

import pytest

from orchestrator.cli.main import main

BEFORE = "model,gpus,img/s\n[red]a,1,100\n[red]a,1,101\nb,2,200\nb,2,202\nb,4,300\n"
SLOWED = "model,gpus,img/s\n[red]a,1,100\n[red]a,1,101\nb,2,170\nb,2,171.7\n"


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    def run(before, after, *flags):
        paths = [tmp_path / "before.csv", tmp_path / "after.csv"]
        for path, text in zip(paths, (before, after), strict=True):
            path.write_text(text)
        monkeypatch.setattr(sys, "argv", ["orchestrator", "compare", *map(str, paths), *flags])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return run


def test_exit_statuses(compare):
    assert compare(BEFORE, BEFORE, "--fail-below", "0.95")[0] == 0
    assert compare(BEFORE, SLOWED)[0] == 0
    assert compare(BEFORE, SLOWED, "--fail-below", "0.8")[0] == 0
    assert compare(BEFORE, SLOWED, "--fail-below", "0.95")[0] == 1
    assert compare(BEFORE, SLOWED, "--fail-below", "95")[0] == 2
    assert compare(BEFORE, "model,gpus,img/s\nc,1,5\n")[0] == 2


def test_the_terminal_names_what_fell(compare):
    _, out, _ = compare(BEFORE, SLOWED, "--fail-below", "0.95")
    (line,) = [line for line in out.splitlines() if "fails the gate" in line]
    assert "2 workers" in line and "0.85x" in line
    assert "[red]a" in out
    assert "4 workers" in out.split("Only before")[1]


def test_json(compare):
    document = json.loads(compare(BEFORE, SLOWED, "--json", "--fail-below", "0.95")[1])
    assert document["passed"] is False
    found = [(point["workers"], round(point["ratio"], 2), point["verdict"]) for point in document["points"]]
    assert found == [(1, 1, "same"), (2, 0.85, "slower")]
    assert [point["workers"] for point in document["only_before"]] == [4]


def test_a_doubt_that_both_tables_share_changes_no_ratio(compare):
    _, out, _ = compare("gpus,epoch time\n1,25m\n2,40m\n", "gpus,epoch time\n1,25m\n2,20m\n", "--json")
    assert [point["ratio"] for point in json.loads(out)["points"]] == pytest.approx([1, 2])


def test_a_doubt_about_one_table_alone_must_be_settled(compare):
    status, _, err = compare("gpus,epoch time\n1,25m\n2,40m\n", "gpus,img/s\n1,100\n2,150\n")
    assert (status, "--epoch-is" in err) == (2, True)
