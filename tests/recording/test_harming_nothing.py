"""A recorded job is the user's own, whatever befalls the recorder."""

import gzip
import json
import signal
import sys
import textwrap
import threading
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

import orchestrator
from orchestrator import shield
from orchestrator.entry_points import EntryPoint, Layer
from orchestrator.recording import reading
from orchestrator.recording.rank.identity import process_facts

SCRIPTS = Path(__file__).parent / "scripts"
LOOP = """
import sys, time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.ones(80, 4), batch_size=8, num_workers={workers})
def train(epochs):
    for _ in range(epochs):
        for x in loader:
            time.sleep(0.01)
            model(x).mean().backward()
            optimizer.step()
"""


def script(folder, body, workers=0):
    (folder / "train.py").write_text(LOOP.format(workers=workers) + textwrap.dedent(body))
    return "train.py"


def runs(folder):
    return orchestrator.load(folder / "record").summary().records


def test_input_output_and_exit_status_are_the_jobs(run):
    done = run("sh", "-c", 'read word; echo "$word" "$@"; exit 7', "sh", "--json", "a b", given="hello\n", status=7)
    assert done.stdout == "hello --json a b\n"
    assert done.stderr.startswith("orchestrator: recording") and done.stderr.count("\n") == 1
    run("sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)


def test_signals_are_inherited_as_without_it(run):
    ignoring = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    show = ["grep", "^Sig[IB]", "/proc/self/status"]
    recording = [sys.executable, "-m", "orchestrator", "record", "--output", "record", "--"]
    assert run(*ignoring, *recording, *show, recorded=False).stdout == run(*ignoring, *show, recorded=False).stdout


def test_a_python_that_trains_nothing_is_left_alone_and_keeps_its_own_sitecustomize(run, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("MINE = True")
    show = "import sys, sitecustomize; print(sitecustomize.MINE, 'orchestrator' in sys.modules, sys.path)"
    line = ["python", "-c", show]
    assert run("PYTHONPATH=own", *line).stdout == run(*line, recorded=False, PYTHONPATH="own").stdout


def test_a_folder_that_cannot_be_made_does_not_stop_the_job(run, tmp_path):
    (tmp_path / "record").write_text("a file")
    done = run("echo", "trained")
    assert done.stdout == "trained\n" and "is not recorded" in done.stderr
    assert (tmp_path / "record").read_text() == "a file"


def test_a_sweeps_folder_and_an_unknown_command_are_refused(run, tmp_path):
    assert "no such command" in run("no-such-program", status=2).stderr
    (tmp_path / "record").mkdir()
    (tmp_path / "record/report.html").write_text("mine")
    assert "holds report.html" in run("true", status=2).stderr


@pytest.fixture
def errors(monkeypatch):
    monkeypatch.setattr(shield, "state", shield._State())
    seen = []
    shield.put_up(seen.append)
    return seen


@pytest.mark.parametrize("fails", ["before", "after"])
def test_a_call_is_made_once_whenever_its_hook_fails(errors, fails):
    def hook(original, value):
        if fails == "after":
            original(value)
        raise KeyError("ours")

    calls = []
    shielded = shield.hook(hook)
    assert [shielded(lambda value: calls.append(value) or value, value) for value in (1, 2)] == calls == [1, 2]
    assert len(errors) == 1


def test_the_jobs_own_errors_pass_through_a_hook_even_from_a_signal_handler(errors):
    def preempted(*_):
        raise TimeoutError

    with pytest.raises(ZeroDivisionError):
        shield.hook(lambda original: original())(lambda: 1 / 0)
    before = signal.signal(signal.SIGUSR2, preempted)
    try:
        with pytest.raises(TimeoutError):
            shield.callback(lambda: signal.raise_signal(signal.SIGUSR2))()
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert errors == [] and not shield.state.hooks_are_off


def test_a_librarys_error_passes_through_an_entry_point_once(errors, monkeypatch):
    calls = []
    library = ModuleType("shielded_library")
    library.fetch = lambda: calls.append(1) or 1 / 0
    monkeypatch.setitem(sys.modules, "shielded_library", library)
    EntryPoint("shielded_library:fetch").intercept(Layer.OBSERVE, lambda proceed: proceed())
    with pytest.raises(ZeroDivisionError):
        library.fetch()
    assert (calls, errors) == ([1], [])


def test_a_secret_among_the_arguments_is_withheld_whole(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "two words9", "db.password=semi;colon7", "--lr=0.1"])
    arguments = process_facts(0, 0)["arguments"]
    assert arguments.endswith(" --lr=0.1") and not any(part in arguments for part in ("two", "words", "semi", "colon"))


@pytest.mark.parametrize("trouble", ["validation", "slowness", "an error"])
def test_a_trace_does_not_run_on_through(errors, monkeypatch, tmp_path, trouble):
    from orchestrator.frameworks.torch.tracing import traced
    from orchestrator.hooks.torch.private import is_profiling
    from orchestrator.recording.rank import tracer

    monkeypatch.setattr(tracer, "around_when_imported", lambda *_: None)
    monkeypatch.setattr(tracer, "traced", lambda gpu: traced(gpu=False))
    scribe = SimpleNamespace(rank=0, processes=1, note=print, training_thread=threading.get_ident())
    scribe.steps_ended = tracer.AFTER_STEPS[0]
    tracing = tracer.Tracer()
    tracing.step_ended(scribe, tmp_path)
    tracing.pass_began(trains=True)
    assert is_profiling()

    if trouble == "an error":
        shield.fail(OSError("the disk is full"))
    if trouble == "slowness":
        monkeypatch.setattr(tracer, "LONGEST_S", 0)
    shield.callback(tracing.pass_began)(trains=trouble != "validation")
    assert not is_profiling()
    scribe.steps_ended += tracer.TRACED_STEPS
    tracing.step_ended(scribe, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_job_is_recorded_with_no_heavy_import_and_nothing_kept_alive(run, tmp_path):
    """One start of torch serves for several checks. The shell script sets PYTHONPATH anew, as many do."""
    body = """
        import gc, weakref
        train(2)
        with torch.profiler.profile(with_stack=True) as profiler:  # It takes `Module.__call__` apart.
            train(1)
        assert any("Linear" in event.name for event in profiler.events())
        del profiler
        torch.save(model.state_dict(), "model.pt")
        weight = weakref.ref(model.weight)
        del model, optimizer
        gc.collect()
        print(weight() is None, HEAVY)
        token = "hf_abcdefghijklmnopqrstuvwxyzABCDEFGH"; time.sleep(0)
    """
    heavy = "('pandas', 'pydantic', 'ray', 'psutil', 'scipy', 'torch._dynamo', 'torch.distributed.fsdp')"
    script(tmp_path, body, workers=1)
    source = (
        (tmp_path / "train.py")
        .read_text()
        .replace("0.01)\n ", '0.01, *"hf_abcdefghijklmnopqrstuvwxyzABCDEFGH"[:0])\n ')
    )
    (tmp_path / "train.py").write_text(f"import sys, torch\nHEAVY = set({heavy}) & set(sys.modules)\n{source}")
    (tmp_path / "train.sh").write_text(
        f"export PYTHONPATH={Path(orchestrator.__file__).parent.parent}\npython train.py"
    )
    assert run("bash", "train.sh").stdout == "True set()\n"
    [recorded] = runs(tmp_path)
    [path] = reading.files_in(tmp_path / "record")  # and none from a loader's worker
    assert (recorded.steps, recorded.state) == (30, "finished")
    assert b"time.sleep(0.01" in path.read_bytes() and b"hf_abcdefgh" not in path.read_bytes()
    assert (tmp_path / "model.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
        "from orchestrator.hooks.torch import counting; counting.SampleCounter.forward = None",
        "from orchestrator.hooks.torch import ledger; ledger.Ledger.fetched = None",
        "from orchestrator.recording.rank import scribe; scribe.Scribe.step_ended = None",
    ],
    ids=["full_disk", "in_a_pass", "in_a_fetch", "in_a_step"],
)
def test_a_fault_of_the_recorder_stops_only_the_recording(run, tmp_path, fault):
    body = f"""
        passes = []
        model.register_forward_hook(lambda *_: passes.append(1))
        train(1)
        {fault}
        train(9)
        print(len(passes))
    """
    done = run("python", script(tmp_path, body))
    assert done.stdout == "100\n"
    assert done.stderr.count("recording has stopped, and the job goes on") == 1 and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_job_is_preempted_and_then_killed_and_both_starts_are_one_run(start, tmp_path):
    body = """
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(99))
        train(12)
        print("training", flush=True)
        train(10_000)
    """
    for sent, status in ((signal.SIGUSR1, 99), (signal.SIGKILL, -9)):
        job = start("python", script(tmp_path, body))
        assert job.stdout.readline() == "training\n"
        time.sleep(1)
        assert runs(tmp_path)[0].state == "unfinished"
        job.send_signal(sent)
        assert job.wait(60) == status
    [recorded] = runs(tmp_path)
    assert len(recorded.restarts) == 1 and recorded.steps > 200


@pytest.mark.slow
def test_blocks_of_a_notebook_record_a_model_that_was_built_before(run, tmp_path):
    body = """
        import os, orchestrator
        before = dict(os.environ)
        for name, epochs in (("record", 2), ("second", 3)):
            train(1)
            with orchestrator.record(output=name):
                train(epochs)
        print(before == dict(os.environ))
    """
    assert run("python", script(tmp_path, body), recorded=False).stdout == "True\n"
    trials = orchestrator.load([tmp_path / "record", tmp_path / "second"]).trials
    assert (list(trials["steps"]), list(trials["global_batch"])) == ([20, 30], [8, 8])


def test_a_forked_trainer_is_recorded_though_its_parent_tried_the_model_and_a_later_one_is_told_of(run, tmp_path):
    body = """
        import multiprocessing
        def in_child(function, *arguments):
            child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
            child.start()
            child.join()
            assert child.exitcode == 0
        def train_and_fork():
            train(2)
            in_child(train, 1)
        model(torch.ones(8, 4))
        in_child(train_and_fork)
    """
    done = run("python", script(tmp_path, body, workers=1))
    [recorded] = runs(tmp_path)
    assert (recorded.steps, recorded.state, list(recorded.restarts)) == (20, "finished", [])
    assert done.stderr.count("They are not recorded") == 1 and "has stopped" not in done.stderr


def test_a_trace_is_stored_without_its_secrets(tmp_path):
    from orchestrator.recording.rank import tracer

    events = [{"name": "aten::mm", "ts": index} for index in range(1000)]
    label = {"name": "fetch https://user:hunter2pass@example.com"}
    tracer._save(json.dumps([label, *events, label], indent=1), tmp_path / "rank0.json.gz")
    first, *stored, last = json.loads(gzip.decompress((tmp_path / "rank0.json.gz").read_bytes()))
    assert stored == events and first == last
    assert first["name"].startswith("fetch https://user:<secret-") and "hunter2" not in first["name"]


@pytest.mark.slow
def test_tensorflow_exports_the_same_variables_and_steps_that_still_train(run, tmp_path):
    outputs = []
    for recorded in (False, True):
        assert "has stopped" not in run("python", SCRIPTS / "exporting.py", recorded=recorded).stderr
        outputs.append(run("python", SCRIPTS / "exporting.py", "load", recorded=False).stdout)
    assert outputs[0] == outputs[1] and "VARIABLE_VALUE" in outputs[0]
    assert runs(tmp_path)[0].steps == 30


@pytest.mark.slow
def test_the_compiler_makes_the_same_graphs(run, tmp_path):
    plain = run("python", SCRIPTS / "compiled.py", recorded=False)
    recorded = run("python", SCRIPTS / "compiled.py")
    assert recorded.stdout == plain.stdout
    assert recorded.stderr.count("\n") == plain.stderr.count("\n") + 1
    assert runs(tmp_path)[0].steps == 89  # The first compiled update shows only afterwards that it is one.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "hf", "lightning", "keras"])
def test_a_seeded_run_ends_with_the_same_weights(run, tmp_path, kind):
    workers = 2 if kind in ("ddp", "fsdp") else 1
    launcher = (
        ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"] if workers > 1 else ["python"]
    )
    outputs = [run(*launcher, SCRIPTS / "seeded.py", kind, recorded=way).stdout for way in (False, True)]
    plain, recorded = (output.splitlines()[-1] for output in outputs)
    assert recorded == plain and plain.startswith("weights ")
    [trial] = orchestrator.load(tmp_path / "record").trials.to_dict("records")
    assert (trial["workers"], trial["steps"], trial["batch_per_worker"]) == (workers, 32, 8)
