"""From a secret in the user's files to everything that a sweep stores or shows."""

import gzip
import json
import subprocess

import pandas as pd
import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.cli.main import app
from orchestrator.errors import OrchestratorError
from orchestrator.profiling.task import ProfileResult
from orchestrator.profiling.trace import TraceResult, TraceTask
from orchestrator.results.folder import Folder
from orchestrator.results.parquet import TableFile
from orchestrator.spec.result import TimeResult
from tests.fake_executor import FakeExecutor, Listener, quiet, run_on, timed
from tests.ray_head import COMMAND
from tests.secrets.cases import RANDOM, WEAK


def stored_text(folder):
    texts = []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        texts.append(pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else data.decode(errors="replace"))
    return "\n".join(texts)


def write(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text.replace("@@", WEAK))


@pytest.mark.parametrize(
    ("job", "files", "read"),
    [
        ({"script": "train.py"}, {"train.py": "import keys\nlogin(keys.WORD)", "keys.py": 'WORD = "@@"'}, ()),
        ({"script": f"train.py --word {WEAK}"}, {"train.py": 'login("@@")'}, ()),
        ({"script": "bash run.sh"}, {"run.sh": "W=@@\npython train.py --token $W", "train.py": ""}, ()),
        ({"script": "train.py"}, {"train.py": "", "late.yaml": "password: @@"}, ("late.yaml",)),
        ({"script": "train.py"}, {"train.py": "", "plugin.py": 'login("@@")'}, ()),
        ({"workload": "job.py:build"}, {"job.py": 'def build(context, api_key="@@"): pass'}, ()),
    ],
    ids=["module", "script line", "shell script", "file that it reads", "file of a traceback", "job"],
)
def test_what_a_failing_job_prints_is_withheld(tmp_path, job, files, read):
    write(tmp_path, files)
    error = f'Refused: {WEAK}\n  File "{tmp_path}/plugin.py", line 1, in <module>'
    failed = TimeResult("failed", error, log=f"using {WEAK}", read=frozenset(read))
    with pytest.raises(OrchestratorError, match="Refused: <secret-") as raised:
        run_on(FakeExecutor(lambda _: failed), job | {"workers": 1, "base_dir": tmp_path}, tmp_path / "out")
    assert "using <secret-" in stored_text(tmp_path / "out")
    assert WEAK not in f"{raised.value} {stored_text(tmp_path / 'out')}"


def test_a_failed_watch_and_a_trace_are_withheld(tmp_path):
    write(tmp_path, {"train.py": 'login("@@")'})

    def watch(trial):
        trace = json.dumps({"traceEvents": [{"name": f"fetch {WEAK}"}]})
        return (
            TraceResult("ok", trace=trace)
            if isinstance(trial.task, TraceTask)
            else ProfileResult("failed", f"Refused: {WEAK}")
        )

    sweep, said = {"script": "train.py", "workers": 1, "repeats": 1, "trace": True, "base_dir": tmp_path}, Listener()
    run_on(FakeExecutor(timed, watch=watch), sweep, tmp_path / "out", said=said)
    assert said.coded("progress.profile_failed")[0]["error"].startswith("Refused: <secret-")
    assert "fetch <secret-" in stored_text(tmp_path / "out")


@pytest.fixture
def stored_before(tmp_path):
    """A folder whose lines of source were stored as they are. The user's file shows that `word` is a secret."""
    (tmp_path / "train.py").touch()
    sweep = {"script": "train.py", "workers": 1, "repeats": 1, "base_dir": tmp_path}
    trials = run_on(FakeExecutor(watch=quiet), sweep, tmp_path / "out")
    site = {"point_id": trials["point_id"][0], "file": "train.py", "kind": "input", "time_s": 0.05}
    lines = {1: '    auth=("me", "fig-and-date"),', 2: f'word = "{WEAK}"', 3: RANDOM}
    TableFile(Folder(tmp_path / "out"), "sites").append([site | {"line": n, "code": line} for n, line in lines.items()])
    write(tmp_path, {"train.py": 'word = "@@"\nlogin(word)'})
    return tmp_path / "out"


def test_a_folder_that_was_stored_before_is_analyzed_without_its_secrets(stored_before):
    result = CliRunner().invoke(app, ["analyze", str(stored_before), "-v"], catch_exceptions=False)
    shown = [result.stdout, *((stored_before / name).read_text() for name in ("report.html", "summary.json"))]
    shown.append(orchestrator.load(stored_before).sites().to_csv())
    assert all("secret-" in text for text in shown)
    assert not [secret for secret in ("fig-and-date", WEAK, RANDOM) if secret in "".join(shown)]
    assert "do not share the folder" in result.stderr


def test_resuming_takes_them_out_of_the_stored_lines(stored_before, tmp_path):
    (tmp_path / "train.py").write_text("")
    run_on(FakeExecutor(), {"script": "train.py", "workers": 1, "repeats": 1, "base_dir": tmp_path}, stored_before)
    assert "fig-and-date" not in stored_text(stored_before)


SCRIPT = f'''\
import os, time, warnings, torch
from torch.utils.data import DataLoader, Dataset
def sign_in(user, password): print("signing in", user, "with", password)
class Remote(Dataset):
    def __len__(self): return 100_000
    def __getitem__(self, index):
        word = "long-walk-home"; private_key = """
        middle-of-the-key
        """; time.sleep(0.002); sort_key = "length"
        padded = ["{"a " * 133}", "{RANDOM}"]
        with torch.profiler.record_function(word): return dict(api_key=word) and torch.ones(4)
sign_in("me", "{WEAK}"); warnings.warn("quoted with its line")
print(os.environ["FROM_SHELL"])
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for x in DataLoader(Remote(), batch_size=8):
    model(x).square().mean().backward()
    optimizer.step()
'''


@pytest.mark.slow
def test_a_real_sweep_of_a_launch_line_shows_no_secret(tmp_path):
    shell = "set -x\nexport FROM_SHELL=red-kite-flying\n: --password $FROM_SHELL\npython train.py\n"
    write(tmp_path, {"train.py": SCRIPT, "run.sh": shell})
    line = "run --no-ray --workers 1 --set repeats=1 --set watch=1 --trace --output out -- bash run.sh"
    done = subprocess.run([*COMMAND, *line.split()], cwd=tmp_path, capture_output=True, text=True, check=True)
    everything = done.stdout + done.stderr + stored_text(tmp_path / "out")
    secrets = ["long-walk-home", "middle-of-the-key", RANDOM[:8], WEAK, "red-kite-flying"]
    assert not [secret for secret in secrets if secret in everything]
    assert 'sort_key = "length"' in done.stdout
    assert "signing in me with <secret-" in everything
    assert "do not share" not in everything
