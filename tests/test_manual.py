"""The manual's examples run, or where they need a cluster, are accepted."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from orchestrator.cli.main import app
from orchestrator.sweep.reading import read_sweep
from tests.made_up_record import MadeUp
from tests.needs import ROOT
from tests.report.sweeps import store, sweep

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = [
    shlex.split(line, comments=True)
    for page in PAGES
    if page.name not in ("architecture.md", "commands.md")
    for line in re.findall(r"(?:^|^\$ | -- )orchestrator (.*)", page.read_text(), re.MULTILINE)
]
NO_CLUSTER = ("analyze", "predict", "compare")


def python_block(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manuals_job_trains_by_the_manuals_command(tmp_path):
    (tmp_path / "job.py").write_text(python_block("docs/jobs.md"))
    line = re.search(r"^orchestrator run .*", (ROOT / "docs/jobs.md").read_text(), re.MULTILINE)[0]
    command = [sys.executable, "-m", *shlex.split(line), "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    [curve] = json.loads(done.stdout)["curves"]
    assert [point["status"] for point in curve["points"]] == ["ok"]


def test_every_ready_sweep_is_valid():
    files = sorted((ROOT / "sweeps").rglob("*.yaml"))
    assert len(files) >= 10
    for file in files:
        original = [words for line in file.read_text().splitlines() for words in re.findall(r"--set (\S+)", line)]
        assert read_sweep(file, [words for words in original if "params.data" not in words]).workload


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    manual = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in manual] == []


@pytest.mark.parametrize("words", [words for words in COMMANDS if words[0] not in NO_CLUSTER], ids=" ".join)
def test_a_command_for_a_cluster_is_accepted(words, monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http://127.0.0.1:1")  # as the lab exports it
    command = typer.main.get_command(app).commands[words[0]]
    assert command.make_context(words[0], words[1:]).args == []


def test_the_other_commands_give_an_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(sweep(batches=(32, 128), repeats=2), tmp_path / "results/x")
    for name in ("a", "b", "before", "after", "rehearsed"):
        (tmp_path / "results" / name).symlink_to("x")
    for ranks in (2, 8, 32):
        MadeUp(ranks, steps=40).write(tmp_path / "records" / str(ranks))
    table = re.search(r"cat timings.csv\n(.*?)\$", (ROOT / "docs/timings.md").read_text(), re.DOTALL)[1]
    (tmp_path / "timings.csv").write_text(table)
    (tmp_path / "points.csv").write_text("workers\n2\n")
    commands = [words for words in COMMANDS if words[0] in NO_CLUSTER]
    assert len(commands) >= 7
    for words in commands:
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert (done.exit_code, "samples" in done.stdout) == (0, True), words


def test_the_sweeps_of_built_in_workloads_are_valid(tmp_path):
    (tmp_path / "wines.csv").write_text("acid,kind\n" + "1,red\n2,white\n" * 20)
    found = []
    built_ins = (ROOT / "docs/jobs.md").read_text().partition("## Backends")[0]
    for block in re.findall(r"```yaml\n(.*?)```", built_ins, re.DOTALL):
        (tmp_path / "sweep.yaml").write_text(block)
        found += read_sweep(tmp_path / "sweep.yaml").workload
    assert found == ["resnet", "mlp"]
