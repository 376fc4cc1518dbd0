"""The verdict and its files are made whatever becomes of the charts' renderer."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.main import app
from orchestrator.report import pictures, renderer, tuned
from orchestrator.results.folder import Folder
from orchestrator.tuning.tuned import Tuned
from tests.ray_head import COMMAND
from tests.report.sweeps import store, sweep

DRAWS = 'def vegalite_to_svg(*_, **__): return \'<svg width="9" height="9"></svg>\'\n'
FAULTS = {
    "aborts": ("import os\nos.write(2, b'native stack')\nos.abort()", "the renderer crashed (Aborted)"),
    "aborts late": (
        "import os\ndef vegalite_to_svg(chart, **_): return os.abort() if 'layer' in chart else ''",
        "the renderer crashed (Aborted)",
    ),
    "exits": ("import os\nos._exit(3)", "the renderer exited with status 3"),
    "hangs": ("import time\ntime.sleep(600)", "the renderer did not answer within 1 s"),
    "raises": ("def vegalite_to_svg(*_, **__): raise ValueError('no font')", "drawing raised ValueError: no font"),
    "is absent": ("raise ModuleNotFoundError(name='vl_convert')", "vl_convert is not installed"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a module in the place of vl_convert, for the renderer's next process."""

    def install(source):
        (tmp_path / "vl_convert.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        if "sleep" in source:
            monkeypatch.setattr(renderer, "LIMIT_S", 1)

    renderer.RENDERER.close()
    pictures._warn_once.cache_clear()
    yield install
    renderer.RENDERER.close()


def command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0
    return result


@pytest.mark.parametrize(("source", "cause"), FAULTS.values(), ids=FAULTS)
def test_analyze_writes_its_files_and_warns_once(install, tmp_path, capfd, source, cause):
    install(source)
    folder = store(sweep(), tmp_path / "results")
    Folder(folder).write("charts/speedup.png", b"out of date")
    result = command("analyze", folder, "--json", "--report", tmp_path / "page.html")
    why = f"No charts were drawn, because {cause}."
    assert [line for line in result.stderr.splitlines() if "charts" in line] == [f"warning: {why}"]
    assert json.loads((folder / "summary.json").read_text()) == json.loads(result.stdout)
    for page in (folder / "report.html", tmp_path / "page.html"):
        assert why in page.read_text() and "<svg" not in page.read_text()
    assert not [*folder.glob("charts/*")]
    assert "native stack" not in capfd.readouterr().err


def test_predict_tune_and_a_notebook_do_without_them(install, tmp_path):
    install(FAULTS["aborts"][0])
    folder = store(sweep(), tmp_path / "results")
    command("predict", folder, "--workers", 4, "--report", tmp_path / "predicted.html")
    tuned.write_report(Tuned(str(tmp_path), 1, "samples", 10, 10), "job", Folder(tmp_path))
    pages = [(tmp_path / name).read_text() for name in ("predicted.html", "report.html")]
    assert all("No charts were drawn" in page for page in (*pages, orchestrator.load(folder)._repr_html_()))
    assert json.loads((tmp_path / "tune.json").read_text())["gain"] == 1


def test_analyze_draws_them_once_the_renderer_works_again(install, tmp_path):
    install(FAULTS["aborts"][0])
    folder = store(sweep(), tmp_path / "results")
    command("analyze", folder)
    install(f"{DRAWS}def svg_to_png(*_, **__): return b'a picture'")
    command("analyze", folder)
    assert (folder / "charts/speedup.png").read_bytes() == b"a picture"
    assert "No charts" not in (folder / "report.html").read_text()


def test_altair_need_not_be_installed(tmp_path):
    folder = store(sweep(), tmp_path / "results")
    program = "import sys; sys.modules['altair'] = None; from orchestrator.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "analyze", folder], capture_output=True, text=True, check=True
    )
    assert "warning: No charts were drawn, because altair is not installed." in done.stderr
    assert "altair is not installed" in (folder / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("line", ["run --no-ray --workers 1", "rehearse --workers 1,2"])
def test_a_sweep_ends_well_with_limited_address_space_and_leaves_no_core_file(tmp_path, line):
    settings = "--set workload=mlp --set model_size=16 --set repeats=1 --set explain=false --output out"
    limited = [
        "bash",
        "-c",
        'ulimit -v 16000000 -c hard; exec "$@"',
        "bash",
        *COMMAND,
        *line.split(),
        *settings.split(),
    ]
    done = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "samples/s" in done.stdout
    assert done.stderr.count("No charts were drawn") == 1
    assert "ulimit -v" in (tmp_path / "out/report.html").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
