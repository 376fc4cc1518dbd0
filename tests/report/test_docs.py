import runpy

from tests.needs import ROOT


def test_the_page_of_columns_matches_the_schema():
    script = runpy.run_path(str(ROOT / "docs/make_columns.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run: python docs/make_columns.py"
