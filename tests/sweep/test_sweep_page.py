import re
import runpy

from orchestrator.sweep.model import KEYS
from orchestrator.sweep.reading import read_sweep
from tests.needs import ROOT

PAGE = (ROOT / "docs/sweep-file.md").read_text()


def test_the_tables_match_the_code():
    assert runpy.run_path(str(ROOT / "docs/make_sweep_file.py"))["page"]() == PAGE, (
        "Run: python docs/make_sweep_file.py"
    )
    assert [key for key in KEYS if f"`{key}`" not in PAGE] == []


def test_the_example_is_a_valid_sweep(tmp_path):
    (tmp_path / "sweep.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert read_sweep(tmp_path / "sweep.yaml").workers == (1, 2, 4)
