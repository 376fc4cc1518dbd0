import re
import runpy

import pytest

from orchestrator.report.charts import NAMES
from tests.needs import ROOT
from tests.report.sweeps import store, sweep, with_failure

PAGE = (ROOT / "docs/results.md").read_text()


def test_the_page_of_columns_matches_the_schema():
    script = runpy.run_path(str(ROOT / "docs/make_columns.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run: python docs/make_columns.py"


def test_the_page_of_commands_and_python_matches_the_code():
    script = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run: python docs/make_reference.py"


def test_the_manual_names_every_figure():
    assert [name for name in NAMES if f"| `{name}` |" not in PAGE] == []


def test_the_recipes_give_the_right_answers(tmp_path, monkeypatch):
    store(with_failure(sweep(batches=(32, 1000)), "no room", "oom"), tmp_path / "results/x")
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, names)

    assert names["recommended"][["batch_per_worker", "workers"]].values.tolist() == [[32, 1], [1000, 2]]
    assert names["predicted"]["workers"].tolist() == [4, 4]
    assert (names["cheapest"].workers, names["cheapest"].global_batch) == (1, 1000)
    assert (tmp_path / "speedup.png").read_bytes().startswith(b"\x89PNG")
    assert names["throughput"].loc[("torch-ddp", 1000), 2] == pytest.approx(2000 / 0.111, rel=0.03)
    assert names["failures"].to_dict() == {("oom", "no room"): 1}
    assert names["waiting"].tolist() == [0, 0]
    assert names["tails"].loc[(2, 1), 0.99] == pytest.approx(0.111, rel=0.03)
