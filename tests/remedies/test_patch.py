"""Each source marks the call that a survey would have seen with `#@`."""

import ast
import subprocess
import textwrap

import pytest

from orchestrator.remedies import patch
from orchestrator.remedies.case import Case
from orchestrator.remedies.table import REMEDIES
from orchestrator.spec.setting import Call
from orchestrator.spec.tuning import Built, Survey, digest
from tests.simulate import point

KINDS = {
    "loader": ("DataLoader", {"num_workers": 1, "prefetch_factor": 2}),
    "ddp": ("DistributedDataParallel", {}),
    "accumulation": ("", {"syncs": 4, "sync_when": "i % 4 == 3"}),
    "setup": ("", {"gc_share": 0.2}),
    "threads": ("set_num_threads", {}),
    "fit": ("fit", {}),
    "model": ("", {"convolutions": True}),
}


@pytest.fixture
def patched(tmp_path):
    """The file after `patch -p1`, or None if the change is left as lines to add."""

    def run(source, kind, file="train.py", **values):
        original = textwrap.dedent(source).encode() if isinstance(source, str) else source
        (tmp_path / file).write_bytes(original)
        lines = dict(enumerate(original.split(b"\n"), 1))
        marked = next(number for number, line in lines.items() if b"#@" in line)
        call = next(
            node for node in ast.walk(ast.parse(original)) if isinstance(node, ast.Call) and node.lineno == marked
        )
        at, (called, facts) = Call(file, call.lineno, call.end_lineno, call.end_col_offset), KINDS[kind]
        survey = Survey([Built(kind, 0, called, at, "model", facts)], ".", {file: digest(original)})
        backend = "tf-multiworker" if kind == "fit" else "torch-ddp"
        case = Case(point(2, workload="train.py", backend=backend), survey)
        written = patch.write([REMEDIES[name].change(case, value) for name, value in values.items()], survey, tmp_path)
        assert (tmp_path / file).read_bytes() == original
        if written.left:
            return None
        subprocess.run(["patch", "-p1"], input=written.diff, cwd=tmp_path, check=True, capture_output=True)
        assert [(tmp_path / file).read_bytes()] == list(written.sources.values())
        return (tmp_path / file).read_bytes() if isinstance(source, bytes) else (tmp_path / file).read_text()

    return run


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("DataLoader(data,   8)  #@", "DataLoader(data,   8, num_workers=2, persistent_workers=True)  #@"),
        ("DataLoader(d, num_workers = args.j,)#@", "DataLoader(d, num_workers = 2, persistent_workers=True,)#@"),
        ("DataLoader(d, 8, 0, s, b, 1)  #@", "DataLoader(d, 8, 0, s, b, 2, persistent_workers=True)  #@"),
        ("DataLoader(d, **kw)  #@", "DataLoader(d, **dict(kw, num_workers=2, persistent_workers=True))  #@"),
        (
            "u.DataLoader(  #@\n    d,\n    8,  # é\n)",
            "u.DataLoader(  #@\n    d,\n    8,  # é\n    num_workers=2,\n    persistent_workers=True,\n)",
        ),
        (
            "DataLoader(  #@\n    d, 8, shuffle=True\n)",
            "DataLoader(  #@\n    d, 8, shuffle=True, num_workers=2, persistent_workers=True\n)",
        ),
        (
            "from torch.utils.data import DataLoader as L\nL(f('ü'))  #@",
            "from torch.utils.data import DataLoader as L\nL(f('ü'), num_workers=2, persistent_workers=True)  #@",
        ),
        ("create_loader(data)  #@", None),
        ("DataLoader(*given)  #@", None),
    ],
)
def test_arguments_are_set_and_all_else_is_kept(patched, before, after):
    assert patched(before, "loader", num_workers=2, persistent_workers=True) == after


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"# coding: cp1252\n{text}".encode("cp1252"),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
        lambda text: f"\f\n{text}".encode(),
    ],
)
def test_a_file_stays_as_it_was_saved(patched, saved):
    text = "if 1:\n    é = DataLoader(data{})  #@\n"
    found = patched(saved(text.format("")), "loader", file="my train.py", num_workers=2)
    assert found == saved(text.format(", num_workers=2"))


def test_a_statement_brings_its_import_and_leaves_comments_with_their_lines(patched):
    source = "import os\n\ndef main():\n    x = 1\n\n    # the optimizer\n    opt = SGD(p)  #@\n"
    assert patched(source, "setup", gc_freeze=True, gc_threshold=True) == (
        "import os\n\nimport gc\ndef main():\n    x = 1\n\n    gc.freeze()\n    gc.set_threshold(100_000)\n"
        "    # the optimizer\n    opt = SGD(p)  #@\n"
    )
    source = "import torch.nn\nopt = SGD(p)  #@\n"
    assert patched(source, "model", channels_last=True).splitlines()[1] == "model.to(memory_format=torch.channels_last)"


def test_a_hook_goes_on_the_wrapper_by_its_own_name(patched):
    found = patched("self.net = DistributedDataParallel(net)  #@\nrun()\n", "ddp", compression="fp16").splitlines()
    assert found[2:] == ["self.net.register_comm_hook(None, default_hooks.fp16_compress_hook)", "run()"]
    assert patched("if many: net = DistributedDataParallel(net)  #@\n", "ddp", compression="fp16") is None


def test_a_data_set_is_wrapped(patched):
    found = patched("import tensorflow as tf\nm.fit(a if b else c, epochs=2)  #@\n", "fit", prefetch=True)
    assert found.splitlines()[1] == "m.fit((a if b else c).prefetch(tf.data.AUTOTUNE), epochs=2)  #@"


def test_the_sync_is_set_before_the_statement_that_holds_the_forward_pass(patched):
    source = "for i, x in enumerate(data):\n    x = x.to(0)\n    with autocast():\n        loss = model(x)  #@\n"
    found = patched(source, "accumulation", no_sync=True)
    assert found.splitlines()[2:4] == ["    model.require_backward_grad_sync = i % 4 == 3", "    with autocast():"]


def test_a_secret_beside_the_change_stays_out_of_the_patch():
    old = b'HF_TOKEN = "hf_' + b"a1B2" * 8 + b'"\nx = 1\n'
    assert patch._diff("a.py", old, old.replace(b"x = 1", b"x = 2")).endswith(b"@@ -2 +2 @@\n-x = 1\n+x = 2\n")
