"""Write promises.txt from a release's manual: `python -m tests.compatibility.derive_promises COMMIT`.

A program that follows the manual keeps working, so a promise is a flag, key, column, JSON field or Python name that the
manual shows. The list is kept in a file because a shallow clone has no old commits.
Pages and headings are named as in 0.1.0.
"""

import re
import subprocess
import sys
from pathlib import Path

PROMISES = Path(__file__).with_name("promises.txt")
COLUMN_TYPES = {
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "text": "text",
    "timestamp": "time",
    "as given": "swept",
}

# Where each row of the JSON table in verdicts.md lies in the document. The other `Point:` rows are the point itself.
POINT = "curves.points"
VERDICT_OBJECTS = {
    "Document": "",
    "Curve": "curves",
    "Point: `whole_run`": f"{POINT}.whole_run",
    "Point: each of `sites`": f"{POINT}.sites",
    "Fix": f"{POINT}.fixes",
    "Best layout": "best_layouts",
    "Finding": "curves.findings",
    "Break-even": "break_even",
}


def quoted_names(text):
    return re.findall(r"`([a-z_]+)`", text)


def sections(page):
    """Return the text under each second-level heading."""
    parts = re.split(r"^## (.*)\n", page, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def table_rows(text):
    """Return the cells of each row in the text's tables, without their headers."""
    without_headers = re.sub(r"^\|.*\n\|---.*\n", "", text, flags=re.MULTILINE)
    return [line.strip("| ").split(" | ") for line in without_headers.splitlines() if line.startswith("|")]


def between(text, start, end):
    return text.partition(start)[2].partition(end)[0]


def flags(read):
    for command, text in sections(read("commands")).items():
        shown = [cells[0] for cells in table_rows(text)] + re.findall(r"^As for .*", text, re.MULTILINE)
        for flag in re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(shown)):
            yield f"flag {command} {flag}"


def keys(read):
    page = sections(read("sweep-file"))
    for heading, kind in (
        ("Keys that are swept", "key"),
        ("Keys with one value", "key"),
        ("Backend options", "option"),
    ):
        for cells in table_rows(page[heading]):
            yield f"{kind} {cells[0].strip('`')}"


def columns(read):
    for file, text in sections(read("columns")).items():
        for name, column_type, _ in table_rows(text):
            yield f"column {file.removesuffix('.parquet')} {name.strip('`')} {COLUMN_TYPES[column_type]}"


def python_names(read):
    page = read("python")
    for name, text in sections(page).items():
        if name.isidentifier():
            call = re.match(rf"\s*`({name}\(.*\))`", text)
            yield f"python {call[1] if call else name}"
        else:
            yield from (f"python Results.{cells[0].strip('`')}" for cells in table_rows(text))
    jobs = read("jobs")
    for cells in table_rows(between(jobs, "\n\n| `ctx` | Is |\n|---|---|\n", "\n\n")):
        yield from (f"field Context {name}" for name in quoted_names(cells[0]))
    for names, _, *for_keras in table_rows(between(jobs, "| `KerasJob` |\n|---|---|---|\n", "\n\n")):
        for name in quoted_names(names):
            yield f"field TorchJob {name}"
            if for_keras:
                yield f"field KerasJob {name}"


def json_fields(read):
    def fields(command, parent, text):
        return [f"json {command} {f'{parent}.{name}'.lstrip('.')}" for name in quoted_names(text)]

    for label, text in table_rows(sections(read("verdicts"))["JSON"]):
        yield from fields("analyze", VERDICT_OBJECTS.get(label, POINT), text)
    yield from fields("analyze", "advice", between(read("results"), "has an entry for each job:", "."))
    yield from fields("doctor", "", between(read("doctor"), "what `--json` prints:", "."))
    yield from fields("predict", "predictions", between(read("prediction"), "## Reading the answer", "Meaning"))

    comparing = read("timings").partition("`--json` gives")[2]
    of_a_point = between(comparing, "(each with", "`), ")
    yield from fields("compare", "points", f"{of_a_point}`")
    yield from fields("compare", "", comparing.replace(f"{of_a_point}`", ""))

    for names, text in table_rows(between(read("tuning"), "| JSON | |\n|---|---|\n", "\n\n")):
        yield from fields("tune", "", names)
        if names in ("`changes`", "`rejected`"):
            yield from fields("tune", names.strip("`"), text)


if __name__ == "__main__":
    commit = sys.argv[1]

    def read_page(name):
        return subprocess.check_output(["git", "show", f"{commit}:docs/{name}.md"], text=True)

    lines = [f"# Made by derive_promises.py from the manual of {commit}."]
    for derive in (flags, keys, columns, python_names, json_fields):
        lines += dict.fromkeys(derive(read_page))
    PROMISES.write_text("\n".join(lines) + "\n")
