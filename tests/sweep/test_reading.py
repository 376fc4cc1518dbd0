import numpy as np
import pytest

from orchestrator import InputError, Sweep
from orchestrator.secrets import redact
from orchestrator.sweep.reading import read_sweep

JOBS = """
from orchestrator import KerasJob as Twin, TorchJob
raise SystemExit("reading a sweep must not run the job")
def build(ctx): return TorchJob(None, None, None)
def helper(): return Twin(None, None, None)
def keras(ctx): return helper()
"""
MLP = "workload: mlp\n"
OWN = "workload: job.py:build\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "job.py").write_text(JOBS)

    def read(text, *overrides):
        (tmp_path / "demo.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_sweep(tmp_path / "demo.yaml", overrides)

    return read


def test_defaults(read, tmp_path):
    sweep = read(MLP)
    assert (sweep.name, sweep.base_dir, sweep.backend, sweep.workers) == ("demo", tmp_path, ("torch-ddp",), "auto")
    assert (sweep.device, sweep.batch_per_worker, sweep.timeout, sweep.repeats) == (("auto",), (), 600, None)


def test_the_backend_follows_the_jobs_source(read):
    assert read(OWN).backend == ("torch-ddp",)
    assert read("workload: job.py:keras").backend == ("tf-multiworker",)
    assert read("workload: job:keras").backend == ("tf-multiworker",)
    assert read("script: job.py").backend == ()


def test_gpus_are_workers_on_gpus(read):
    sweep = read(MLP + "gpus: [4, 1, 2, 2]")
    assert (sweep.workers, sweep.device) == ((1, 2, 4), ("gpu",))


def test_values_mean_what_people_mean(read):
    sweep = read(
        OWN + "batch_per_worker: [010, 1e3, 1_024]\nexplain: off\nbudget: 1.5m\nname: 2024\n"
        "params: {lr: 1e-3, at: 1:30, day: 2024-01-02, augment: [on, off], mode: [off, fast], shape: [[64, 64]]}\n"
        "env: {A: 010, B: [on, True], C: 1.10}"
    )
    assert (sweep.batch_per_worker, sweep.explain, sweep.budget, sweep.name) == ((10, 1000, 1024), False, 90, "2024")
    assert sweep.params == {
        "lr": (0.001,),
        "at": ("1:30",),
        "day": ("2024-01-02",),
        "augment": (True, False),
        "mode": ("off", "fast"),
        "shape": ([64, 64],),
    }
    assert sweep.env == {"A": ("010",), "B": ("on", "True"), "C": ("1.10",)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(read, encoding):
    assert read("# café\r\nworkload: mlp\r\nparams:\r\n\xa0\xa0depth: 3\r\n".encode(encoding)).params == {"depth": (3,)}


@pytest.mark.parametrize(
    ("encoding", "comment", "name"),
    [
        ("cp1252", "2\u00d7 faster, 250 µs", "résumé"),
        ("cp1251", "Проверка скорости", "опыт"),
        ("shift_jis", "速度の測定", "実験"),
        ("gbk", "测试训练速度", "实验"),
    ],
)
def test_each_language_keeps_its_letters(read, encoding, comment, name):
    for saved_as in (encoding, "utf-8"):
        assert read(f"# {comment}\n{MLP}name: {name}\n".encode(saved_as)).name == name


def test_a_binary_file_is_no_sweep(read):
    with pytest.raises(InputError, match="not a text file"):
        read(bytes(range(256)))


def test_a_sweep_pasted_with_its_code_fence(read):
    assert read(f"```yaml\n{MLP}workers:\t2\t# a tab is a space here\n```\n").workers == (2,)


def test_a_merge_gives_way_to_own_keys_and_to_earlier_merges(read):
    assert read(OWN + "params: {a: 1, <<: [{a: 2, b: 2}, {b: 3}]}").params == {"a": (1,), "b": (2,)}


def test_a_space_after_the_comma_makes_two_values(read):
    assert read(MLP + "batch_per_worker: [1, 024]").batch_per_worker == (1, 24)


def test_a_script_gets_its_switches_as_typed(read):
    assert read("script: job.py {amp}\nparams: {amp: [on, off]}").params == {"amp": ("on", "off")}


def test_a_job_that_imports_only_keras_is_a_keras_job(read, tmp_path):
    (tmp_path / "job.py").write_text("import keras\nfrom elsewhere import build")
    assert read(OWN).backend == ("tf-multiworker",)


BOMB = "params:\n  a0: &a0 [1, 1]\n" + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        (MLP + "batch_size: 3", 2, "Use batch_per_worker"),
        (MLP + "wrokers: 3", 2, "Did you mean workers?"),
        (MLP + "base_dir: /", 2, "unknown key"),
        (MLP + "workers: 1\nworkers: 2", 3, "repeated from line 2"),
        (MLP + "workers: [1, 0]", 2, "at least 1"),
        (MLP + "gpus: -2", 2, "gpus: -2"),
        (MLP + "workers: true", 2, "whole number"),
        (MLP + "workers: 1.5", 2, "whole number"),
        (MLP + "workers: 1, 2, 4", 2, "[1, 2, 4]"),
        (MLP + "workers: []", 2, "empty"),
        (MLP + "workers: [auto, 2]", 2, "stands alone"),
        (MLP + "workers: 1\ngpus: 2", 3, "Keep one"),
        (MLP + "gpus: 2\ndevice: cpu", 3, "Use workers"),
        (MLP + "batch_per_worker: [1,024]", 2, "Write 1024"),
        (MLP + "model_size: 0", 2, "above zero"),
        (MLP + "cpus_per_worker: .nan", 2, "above zero"),
        (MLP + "timeout: 1:30", 2, "1m30s or 1h30m"),
        (MLP + "seconds: 20m", 2, "Raise timeout"),
        (MLP + "backend: ddp", 2, "Did you mean torch-ddp?"),
        (MLP + "workers: [2, 4]\nglobal_batch: 33", 3, "such as 32"),
        (MLP + "grad_accumulation: auto", 2, "both batch keys"),
        (MLP + "options:\n  compile: on\n  bucket: 5", 4, "Did you mean bucket_mb?"),
        (MLP + "options:\n  servers: 2", 3, "tf-parameter-server"),
        (MLP + "options: {collective: ring}", 2, "gloo, nccl"),
        (MLP + "params:\n  depth: 2\n  dept: 3", 4, "no param 'dept'"),
        (MLP + "env: [A=1]", 2, "not a mapping"),
        (MLP + "name: ../up", 2, "slashes"),
        (MLP + "script: job.py", 2, "Keep one"),
        (MLP + "workers: [1, 2\nrepeats: 3", 2, "Close each bracket"),
        (MLP + "params:\n\tdepth: 2", 3, "not tabs"),
        (MLP + "seed: !!python/name:os.getpid ''", 2, "not supported"),
        (MLP + f"workers: {list(range(1, 201))}\nbatch_per_worker: {list(range(1, 301))}", 3, "180,000 trials"),
        (OWN + "params: &loop {a: *loop}", 2, "aliases"),
        (OWN + "params: " + "[" * 100 + "]" * 100, 2, "levels"),
        (OWN + BOMB, 3, "aliases"),
        (OWN + "backend: tf-mirrored", 2, "builds a TorchJob"),
        ("workload: mpl", 1, "mlp"),
        ("workload: job.py", 1, "job.py:build"),
        ("workload: jobs.py:build", 1, "Did you mean job.py?"),
        ("workload: job.py:biuld", 1, "Did you mean build?"),
        ("workload: no.such.module:build", 1, "no module"),
        ("script: train.py", 1, "does not exist"),
        ("script: job.py 'a", 1, "closing quotation"),
        ("script: job.py > log", 1, "no shell"),
        ("script: job.py -b {batch_per_workr}\nbatch_per_worker: [1, 2]", 2, "{batch_per_workr} names nothing"),
        ("script: job.py -b {batch_per_worker}", 1, "{batch_per_worker} has no value"),
        ("script: job.py\nglobal_batch: 64", 2, "no placeholder"),
        ("script: job.py\nparams:\n  lr: [1, 2]", 3, "Put {lr}"),
        ("workers: 2", 1, "nothing to train"),
        ("", 1, "is empty"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_refused_with_its_line_and_the_way_out(read, text, line, advice):
    with pytest.raises(InputError) as refusal:
        read(text)
    assert f"demo.yaml, line {line}: " in str(refusal.value)
    assert advice in str(refusal.value)


def test_a_huge_or_missing_file_is_refused(read, tmp_path):
    with pytest.raises(InputError, match="over 1 MB"):
        read(MLP + "#" * 1_000_000)
    with pytest.raises(InputError, match=r"Did you mean demo\.yaml"):
        read_sweep(tmp_path / "demo.yml")


def test_overrides(read):
    text = OWN + "gpus: 4\nrepeats: 5\nparams: {depth: 1, width: 2}"
    sweep = read(
        text, "workers=1,2", "repeats=", "params.depth=3,4", "params.shape=[8,8],[9]", "env.A=01", "env.B='0,1'"
    )
    assert (sweep.workers, sweep.device, sweep.repeats) == ((1, 2), ("auto",), None)
    assert sweep.params == {"depth": (3, 4), "width": (2,), "shape": ([8, 8], [9])}
    assert sweep.env == {"A": ("01",), "B": ("0,1",)}
    assert read(text, "params=", "script=job.py").workload == ()
    assert read(text, "device=cpu").workers == (4,)
    assert read(MLP + "workers: 1\ndevice: cpu", "gpus=[1, 2]").device == ("gpu",)


@pytest.mark.parametrize("override", ["workers=0", "workers", "worker=2", "workers.a=1", "workers=[1", "nodes=1,024"])
def test_a_bad_override_is_not_blamed_on_the_file(read, override):
    with pytest.raises(InputError, match=r"^(--set|command line)"):
        read(MLP + "workers: 2", override)


def test_a_sweep_built_in_python(tmp_path):
    sweep = read_sweep(Sweep(workload="mlp", workers=range(1, 3), model_size=np.array([8, 16])), ["seed=3"])
    assert (sweep.workers, sweep.model_size, sweep.seed, sweep.name) == ((1, 2), (8, 16), 3, "mlp")
    assert read_sweep(sweep) == sweep
    with pytest.raises(InputError, match="workers: 0"):
        Sweep(workload="mlp", workers=0)


def test_the_saved_sweep_reads_back_from_the_results_folder(read, tmp_path):
    sweep = read(OWN + "gpus: [1, 2]\nparams: {a: ['1e-3', 'off', 1e-5, null], b: [[1, 2]], c: {d: 1}}\nenv: {E: 08}")
    (tmp_path / "results").mkdir()
    (tmp_path / "results/sweep.yaml").write_text(sweep.to_yaml())
    assert read_sweep(tmp_path / "results/sweep.yaml") == sweep
    (tmp_path / "results/job.py").write_text(JOBS)
    assert read_sweep(tmp_path / "results/sweep.yaml").base_dir == tmp_path / "results"


def test_the_saved_sweep_holds_no_secret(read):
    saved = read(
        "script: job.py --api-key k3y-one --auth t0ken-two\nenv: {HF_TOKEN: t0ken-two, NCCL_DEBUG: INFO}"
    ).to_yaml()
    assert "k3y-one" not in saved
    assert "t0ken-two" not in saved
    assert "INFO" in saved


def test_secrets_are_known_once_read_and_asked_for_once_saved(read, caplog):
    sweep = read(MLP + "env: {HF_TOKEN: t0ken-three}")
    assert "t0ken-three" not in redact("using t0ken-three")
    assert not caplog.text
    read(sweep.to_yaml())
    assert "saved without its secrets" in caplog.text


def test_a_refusal_repeats_no_secret(read):
    with pytest.raises(InputError, match="HF_TOKEN=<secret-"):
        read(MLP + "env: [HF_TOKEN=t0ken-four]")
