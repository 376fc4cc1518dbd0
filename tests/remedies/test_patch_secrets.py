"""A patch shows no secret, and still applies."""

import ast
import subprocess

import pytest

from orchestrator.remedies import patch
from orchestrator.remedies.remedy import Change
from orchestrator.spec.setting import Call
from orchestrator.spec.tuning import Built, Edit, Survey, digest

SECRET = "plum-tree-lantern"
WORKERS = Edit("loader", "2", "num_workers")


def written(folder, source, *edits):
    """Return the patch, once `patch -p1` has shown that it gives the file which trials run."""
    original = source.replace("@@", SECRET).encode()
    (folder / "train.py").write_bytes(original)
    calls = [node for node in ast.walk(ast.parse(original)) if isinstance(node, ast.Call)]
    loaders = [call for call in calls if ast.unparse(call.func) == "DataLoader"]
    places = [Call("train.py", call.lineno, call.end_lineno, call.end_col_offset) for call in loaders]
    built = [Built("loader", number, "DataLoader", at) for number, at in enumerate(places)]
    survey = Survey(built, ".", {"train.py": digest(original)})
    result = patch.write([Change("num_workers", 2, edits=edits)], survey, folder)
    assert SECRET.encode() not in result.diff
    if result.diff:
        subprocess.run(["patch", "-p1", "--binary"], input=result.diff, cwd=folder, check=True, capture_output=True)
        assert [(folder / "train.py").read_bytes()] == list(result.sources.values())
    return result


@pytest.mark.parametrize(
    ("source", "context_lines"),
    [
        ('word = "@@"\nloader = DataLoader(data)\nlogin(word)\n', 0),
        ('word = "@@"\r\nloader = DataLoader(data)\r\nlogin(word)\r\n', 0),
        ('secret = """\n@@\n"""\nloader = DataLoader(data)\n', 1),
        ('loader = DataLoader(\n    Remote(auth=("me", "@@")),\n    8,\n)\n', 2),
        ("a = 1\nb = 2\nloader = DataLoader(Remote(token=args.token))\n", 2),
    ],
)
def test_the_context_stops_short_of_a_secret(tmp_path, source, context_lines):
    result = written(tmp_path, source, WORKERS)
    assert not result.left
    assert sum(line.startswith(b" ") for line in result.diff.splitlines()) == context_lines


@pytest.mark.parametrize(
    "source",
    [
        'loader = DataLoader(Remote(auth=("me", "@@")))\n',
        "loader = DataLoader(data)  # password: @@\n",
        'login("@@")\n\n\n\n\nloader = DataLoader(Remote("@@"))\n',
    ],
)
def test_a_change_to_a_line_with_a_secret_is_left_to_add(tmp_path, source):
    assert written(tmp_path, source, WORKERS) == patch.Patch(left=[WORKERS])


def test_the_other_changes_to_that_file_are_still_patched(tmp_path):
    second = Edit("loader", "2", "num_workers", number=1)
    result = written(tmp_path, 'a = DataLoader(Remote(token="@@"))\nb = DataLoader(data)\n', WORKERS, second)
    assert result.left == [WORKERS]
    assert (tmp_path / "train.py").read_text().endswith('"))\nb = DataLoader(data, num_workers=2)\n')
