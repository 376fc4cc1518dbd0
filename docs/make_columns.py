"""Write the columns in docs/formats.md from the schema: `python docs/make_columns.py`."""

from pathlib import Path

from orchestrator.results import schema

PAGE = Path(__file__).with_name("formats.md")
HEADING = "## Parquet columns"

TYPES = {
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "text": "text",
    "time": "timestamp",
    "swept": "as given",
}
SWEPT = ", ".join(f"`{prefix}<name>`" for prefix in schema.SWEPT_PREFIXES)
ROWS = {
    "trials": f"One row per trial of the sweep. It also has a column for each of {SWEPT} that the sweep gives.",
    "steps": "One row per trial, rank and step.",
    "diagnostics": "One row per trial, window and rank: the runs that explain a shortfall. They enter no curve.",
    "fixes": "One row per trial of a remedy, from `try_fixes`. It has every column of `trials.parquet`, and these.",
    "experiments": (
        "One row per trial of [an experiment on a setting](results.md#settings). It has every column of "
        "`trials.parquet`, and these. Its `loss` is the third step's, and its `weights` are how far they had "
        "moved by then."
    ),
    "whole_run": "One row per point that was watched: [what recurs](method.md#the-whole-run) between its steps.",
    "sites": "One row per watched point, line of your source, and kind of work.",
    "blamed": "One row per point and site that an experiment, a trace or a look at the environment found.",
    "stacks": "One row per watched point and path of its call tree.",
    "line_counts": "One row per watched point and line that ran in its second step, in the order of their first runs.",
    "links": "One row per placement and message size: a bare all-reduce.",
}


def page() -> str:
    lines = [
        PAGE.read_text().partition(HEADING)[0] + HEADING,
        "",
        "<!-- Made by docs/make_columns.py from orchestrator/results/schema.py. -->",
        "",
        f"This is format version {schema.FORMAT_VERSION}. A value that is not known is null.",
    ]
    for table, columns in schema.TABLES.items():
        own = [column for column in columns if table not in ("fixes", "experiments") or column not in schema.TRIALS]
        lines += ["", f"### {table}.parquet", "", ROWS[table], "", "| Column | Type | Meaning |", "|---|---|---|"]
        lines += [f"| `{column.name}` | {TYPES[column.type]} | {column.doc} |" for column in own]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
