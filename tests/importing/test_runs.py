"""Logs, a file for each run, warm-up, and figures that call their own reading into question."""

import json

import pytest

from orchestrator.analysis.scaling import scaling
from orchestrator.errors import InputError
from orchestrator.importing import Ambiguous, read_timings


def speedups(tables):
    return sorted([round(p.speedup, 2) for p in curve.measured] for curve in scaling(tables.trials))


@pytest.fixture
def read(tmp_path):
    """One text, or a folder of files."""

    def reader(files, **flags):
        for name, text in (files if isinstance(files, dict) else {"t.txt": files}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace(" // ", "\n") if isinstance(text, str) else json.dumps(text))
        return read_timings(tmp_path if isinstance(files, dict) else tmp_path / "t.txt", **flags)

    return reader


@pytest.mark.parametrize(
    "text",
    [
        "1 GPU: 100 img/s // 2 GPUs: 150 img/s",
        "with 1 gpu an epoch took 90 s // with 2 gpus an epoch took 60 s",
        "Using 1 GPU, batch size 32 // step 10 | loss 2.1 | tps: 1,000 // "
        "Using 2 GPUs, batch size 32 // step 10 | loss 2.0 | tps: 1,500",
        "world_size=1 // [rank 0] it 5 data 3 ms 100.0 samples/sec // eval: 900 samples/sec // "
        "world_size=2 // [rank 1] it 5 data 3 ms 150.0 samples/sec",
        "1 GPU // Iter #0: 100 img/sec per GPU // 2 GPUs // Iter #0: 75 img/sec per GPU",
        "gpus,epoch,img/s // 1,1,20 // 1,2,100 // 1,3,100 // 2,1,10 // 2,2,120 // 2,3,150 // 2,4,150 // 2,5,150",
        "1\u00a0GPU, 1 EPOCH = 90\u00a0SEC // 2\u00a0GPUs, 1 epoch = 60\u00a0sec",
        "gpus,epoch,img/s // 1,1.0,20 // 1,2.0,100 // 2,1.0,10 // 2,2.0,150",
        "gpus,img/s // 1,600\u00b2 // 2,900",
        "gpus,eval batch per gpu,train batch per gpu,it/s // 1,8,1,4 // 2,4,1,3",
    ],
)
def test_one_and_a_half_in_one_file(read, text):
    assert speedups(read(text)) == [[1, 1.5]]


@pytest.mark.parametrize(
    "line",
    ["iter 10: loss 3.2, time {}.00ms, mfu 1%", "7/7 [====] - 3s {}ms/step - loss: 1.0", "{{'step_time': 0.{}}}"],
)
def test_step_times_in_a_log_have_both_readings(read, line):
    with pytest.raises(Ambiguous) as doubt:
        read({"1gpu.log": line.format(300), "gpus=2.log": line.format(400)})
    assert [speedups(each) for each in doubt.value.readings.values()] == [[[1, 1.5]], [[1, 0.75]]]


CARD = "- train_batch_size: 8 // "


@pytest.mark.parametrize(
    "files",
    [
        {
            "a.json": {"world_size": 1, "img_per_s": 100, "ranks": [{"t": 1}]},
            "b.json": {"world_size": 2, "img_per_s": 150},
        },
        {f"{n}.json": {"config": {"gpus": n}, "metrics": {"samples_per_sec": 50 + 50 * n}} for n in (1, 2)},
        {"np1.csv": "step,img/s // 1,10 // 2,100", "np2.csv": "step,img/s // 1,10 // 2,150", "notes.txt": "Ran well."},
        {"1gpu_run1.log": "100 img/s", "1gpu_run2.log": "100 img/s", "2gpu_run1.log": "150 img/s"},
        {
            "a/train_results.json": {"train_runtime": 9, "train_samples_per_second": 100},
            "a/README.md": CARD,
            "a/checkpoint-5/trainer_state.json": {"log_history": [{"loss": 1}]},
            "b/trainer_state.json": {"global_step": 5, "log_history": [{"loss": 1}, {"train_samples_per_second": 150}]},
            "b/README.md": f"{CARD}- num_devices: 2",
        },
    ],
    ids=["records", "nested", "tables", "repeats", "trainer"],
)
def test_one_and_a_half_in_a_file_for_each_run(read, files):
    assert speedups(read(files)) == [[1, 1.5]]


def test_names_that_tell_jobs_apart_are_not_averaged(read, tmp_path):
    rates = {"vgg_1gpu": 50, "vgg_2gpu": 100, "resnet_1gpu": 100, "resnet_2gpu": 150}
    assert speedups(read({f"{name}.log": f"{rate} img/s" for name, rate in rates.items()})) == [[1, 1.5], [1, 2]]
    assert speedups(read_timings(sorted(tmp_path.glob("vgg*")))) == [[1, 2]]


@pytest.mark.parametrize("tag", ["train/samples_per_sec", "train/loss"])
def test_tensorboard_events_give_their_rate_or_else_the_time_between_steps(tmp_path, tag):
    from tensorboardX import SummaryWriter

    for workers, rate, step_s in ((1, 100, 3), (2, 150, 4)):
        with SummaryWriter(str(tmp_path / f"{workers}gpu")) as writer:
            for step in range(5):
                writer.add_scalar(tag, rate if step else 1, step * 10, walltime=1e9 + step * step_s)
    assert speedups(read_timings(tmp_path, batch_is="per-worker")) == [[1, 1.5]]


def test_a_run_of_unknown_size_is_named(read):
    with pytest.raises(InputError, match=r"a\.log: nothing says how many GPUs"):
        read({"a.log": "100 img/s", "2gpu.log": "150 img/s"})


@pytest.mark.parametrize(
    ("text", "code", "readings"),
    [
        ("gpus,words/s // 1,200 // 2,80", "timings.does_not_rise", [0.4, 0.8]),
        ("gpus,tokens/s // 1,10 // 2,19 // 4,19", "timings.exactly_the_same", [1.9, 7.6]),
        ("gpus,img/s/GPU // 1,100 // 4,380", "timings.too_good", [15.2, 3.8]),
        ("gpus,global batch,ms/step,s/epoch // 1,8,100,1000 // 2,16,250,800", "timings.columns_disagree", [0.8, 1.25]),
    ],
)
def test_a_doubtful_reading_says_so_and_its_flags_give_each(read, text, code, readings):
    tables = read(text)
    question = tables.warnings[0]
    assert question.values.get("doubt", question).code == code
    assert question["flags"] == tuple(tables.other_readings)
    assert [speedups(each)[0][-1] for each in tables.other_readings.values()] == readings
    for flags, reading in tables.other_readings.items():
        name, role = flags.split()[1].strip("'").split("=")
        chosen = read(text, columns={name: role}, epoch_is="dataset")
        assert (speedups(chosen), chosen.other_readings) == (speedups(reading), {})


def test_columns_that_differ_but_agree_on_the_verdict_get_a_warning(read):
    tables = read("gpus,img/s,epoch time // 1,100,20 // 2,150,10.5")
    warning = tables.warnings[0]
    assert warning.code == "timings.columns_differ"
    assert warning["gap"]["speedup"] == pytest.approx(1.5)
    assert warning["gap"]["other_speedup"] == pytest.approx(20 / 10.5)
    assert not tables.other_readings


def write_events(folder, scalars):
    """Write each scalar, given as its tag, value, step and seconds since the start."""
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder)) as writer:
        for tag, value, step, seconds in scalars:
            writer.add_scalar(tag, value, step, walltime=1e9 + seconds)


def test_evaluations_rate_and_time_are_not_taken_for_trainings(tmp_path):
    evaluation_s = 50
    for workers, evaluation_rate in ((1, 100), (2, 400)):
        scalars = []
        for number in range(1, 6):
            logged_s = number * (10 + evaluation_s / workers)
            scalars.append(("train/loss", 1, number * 10, logged_s))
            scalars.append(("eval/samples_per_second", evaluation_rate, number * 10, logged_s + evaluation_s / workers))
        write_events(tmp_path / f"{workers}gpu", scalars)
    assert speedups(read_timings(tmp_path, batch_is="per-worker")) == [[1, 2]]


@pytest.mark.parametrize("logs_batches", [False, True])
def test_keras_numbers_its_scalars_by_epoch(tmp_path, logs_batches):
    for workers, epoch_s in ((1, 60), (4, 30)):
        steps = 40 // workers
        epochs = [("epoch_loss", 1, epoch, (epoch + 1) * epoch_s) for epoch in range(5)]
        batches = [("batch_loss", 1, step, step * epoch_s / steps) for step in range(2, 5 * steps + 1, 2)]
        evaluations = [("evaluation_loss_vs_iterations", 1, (epoch + 1) * steps, s) for _, _, epoch, s in epochs]
        write_events(tmp_path / f"{workers}gpu/train", epochs + batches if logs_batches else epochs)
        write_events(tmp_path / f"{workers}gpu/validation", evaluations + epochs)
    tables = read_timings(tmp_path, batch_is="per-worker", epoch_is="dataset")
    assert speedups(tables) == [[1, 2]]
    if not logs_batches:
        assert len(tables.trials) == 2 * 4


def test_a_trainer_in_one_process_may_have_several_gpus(read):
    files = {}
    for gpus, rate, card in ((1, 100, CARD), (2, 150, f"{CARD}- num_devices: 2"), (4, 200, CARD)):
        files[f"bert_{gpus}gpu/train_results.json"] = {"train_samples_per_second": rate}
        files[f"bert_{gpus}gpu/README.md"] = card
    assert speedups(read(files)) == [[1, 1.5, 2]]


SETTINGS = "world_size ....... {} // batch_size_per_gpu 2 // num_workers: 4 // Using 6 dataloader workers // "


@pytest.mark.parametrize(
    "text",
    [
        "# 1 GPU // 10/40 [00:05<00:15, 1.25it/s] // # 2 GPUs // 10/20 [00:10<00:10, 1.067s/it]",
        "1 GPU // step 5: 900 ms/step // 2 GPUs // step 5: 1.2 sec/step",
        "$ CUDA_VISIBLE_DEVICES=3 python a.py // 0.3 s/it // $ CUDA_VISIBLE_DEVICES=2,3 python a.py // 0.4 s/it",
        "$ torchrun --nproc_per_node=1 a.py // 0.3 s/it // $ torchrun --nnodes 2 --nproc-per-node 1 a.py // 0.4 s/it",
        "1 gpu: 0.3h // 2 gpus: 0.2h",
        "single GPU: 1h 30min // 2x A100 GPUs: 1:00:00",
        f"{SETTINGS.format(8)}100 img/s // {SETTINGS.format(16)}150 images/sec",
        "1 GPU // 0.00it/s // 4.00it/s // Validation: 90.00it/s // 2 GPUs // 3.00it/s",
        "1 GPU // lr: 0.1  img/s: 100 // 2 GPUs // lr: 0.1  img/s: 150",
        "1 GPU // Time: 0.3s, 100.0/s  LR: 0.1 // 2 GPUs // Time: 0.4s, 150.0/s  LR: 0.1",
        "Training on 1 GPU // Epoch 1 finished in 90 s // Training on 2 GPUs // Epoch 1 finished in 60 s",
        "1 GPU // 88 img/s // 100 img/s // 100 img/s // 100 img/s // 2 GPUs // 150 img/s",
    ],
)
def test_one_and_a_half_in_a_pasted_log(read, text):
    flags = {"batch_is": "per-worker"} if "/it" in text or "it/" in text or "step" in text else {}
    assert speedups(read(text, **flags)) == [[1, 1.5]]


@pytest.mark.parametrize(
    "source",
    [
        "# 1 gpu // 100 img/s // # dp 2gpus // 150 img/s // ## ddp, 2 GPUs // 160 img/s",
        "1 GPU: 100 img/s // DP on 2 GPUs: 150 img/s // DDP on 2 GPUs: 160 img/s",
        "1 GPU // 100 img/s // 2 GPUs // DP: 150 img/s // DDP: 160 img/s",
        "ResNet // 1 GPU: 100 img/s // 2 GPUs: 150 img/s //  // VGG // 1 GPU: 50 img/s // 2 GPUs: 80 img/s",
        "Sync,GPUs,img/s,Peak GPU MB // none,1,100,650.5 // buckets,2,150,777.5 // stock,2,160,776.1",
        {"1gpu.log": "100 img/s", "dp_2gpu.log": "150 img/s", "ddp_2gpu.log": "160 img/s"},
        {"dp.csv": "gpus,img/s // 1,100 // 2,150", "ddp.csv": "gpus,img/s // 1,100 // 2,160"},
        {"dp/1gpu.log": "10 img/s", "dp/2gpu.log": "15 img/s", "ddp/1gpu.log": "10 img/s", "ddp/2gpu.log": "16 img/s"},
    ],
)
def test_different_jobs_are_not_merged_however_alike_their_timings(read, source):
    assert speedups(read(source)) == [[1, 1.5], [1, 1.6]]


def test_a_timing_that_is_not_used_is_named(read):
    tables = read("1 GPU: 100 img/s // 2 GPUs: 150 img/s // 4 GPUs: 3 it/s")
    [warning] = [note for note in tables.warnings if note.code == "timings.other_timing"]
    assert warning["place"].endswith("line 3")


def test_a_total_time_that_disagrees_with_the_epochs_is_mentioned(read):
    tables = read("# 1 GPU // Total time: 60 s, 1 epoch 9 s // # 2 GPUs // Total time: 90 s, 1 epoch 6 s")
    assert speedups(tables) == [[1, 1.5]] and tables.warnings[0].code == "timings.columns_differ"


def test_the_flag_that_a_refused_log_names_works(read):
    with pytest.raises(InputError, match="--column 'value=ROLE'"):
        read("1 GPU: 100 // 2 GPUs: 150")
    assert speedups(read("1 GPU: 100 // 2 GPUs: 150", columns={"value": "throughput"})) == [[1, 1.5]]
    with pytest.raises(InputError, match="Put a line such as `2 GPUs`"):
        read("step 1: 100 img/s // step 2: 101 img/s")


def test_every_line_of_a_long_log_counts_by_its_time(read):
    lines = ["1 GPU", *["100 img/s"] * 3001, "2 GPUs", "150 img/s", *["100 img/s", "300 img/s"] * 1500]
    tables = read(" // ".join(lines))
    assert speedups(tables) == [[1, 1.5]] and len(tables.trials) < 300


def test_a_secret_on_a_launch_line_is_no_part_of_a_label(read):
    secrets = f"HF_TOKEN=hf_{'aB3dE6gH9' * 4} torchrun --password hunter2secret"
    lines = [
        f"$ {command} --nproc-per-node {workers} {script} // {100 * workers} samples/s"
        for command, script in [("torchrun", "bert.py"), (secrets, "resnet.py")]
        for workers in (1, 2)
    ]
    tables = read(" // ".join(lines))
    shown = tables.trials.to_csv() + repr(tables.warnings)
    assert speedups(tables) == [[1, 2], [1, 2]]
    assert "aB3dE6gH9" not in shown and "hunter2" not in shown
