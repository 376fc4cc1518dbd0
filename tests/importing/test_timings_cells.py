import contextlib
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.importing.cells import outcome, parse_figure, parse_workers
from orchestrator.importing.roles import recognise
from orchestrator.importing.units import unit_of
from orchestrator.spreadsheet.numbers import parse_number

number = partial(parse_number, decimal=".")
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@pytest.mark.parametrize(
    ("text", "seconds", "counts"),
    [
        ("0:00:0.789", 0.789, None),
        ("36:33", 2193, None),
        ("1:45:49", 6349, None),
        ("1:10 h", 4200, None),
        ("1 day, 2:00:00", 93600, None),
        ("1-02:00:00", 93600, None),
        ("1hr10min", 4200, None),
        ("1h05", 3900, None),
        ("1 hour and 20 minutes", 4800, None),
        ("2m30", 150, None),
        ("PT1H5M", 3900, None),
        ("7m", 420, None),
        ("254ms", 0.254, None),
        ("250 \u00b5s", 0.00025, None),
        ("~1,480 s (estimated)", 1480, None),
        ("12.5 \u00b1 0.4 s", 12.5, None),
        ("1.58 s/it", 1.58, "step"),
        ("12s 254ms/step", 0.254, "step"),
        ("2s 812us/step", 0.000812, "step"),
        ("120s 2s/step", 2, "step"),
        ("25 min an epoch", 1500, "epoch"),
    ],
)
def test_times(text, seconds, counts):
    figure = parse_figure(text, number)
    assert (figure.value, figure.unit.is_rate, figure.unit.counts) == (pytest.approx(seconds), False, counts)


@pytest.mark.parametrize(
    ("text", "per_s", "counts", "per"),
    [
        ("1.25it/s", 1.25, "step", None),
        ("100%|###| 50/50 [00:40<00:00,  1.25it/s, loss=2]", 1.25, "step", None),
        ("58.17 img/s", 58.17, "item", None),
        ("~11k tokens/sec/GPU", 11000, "item", "worker"),
        ("1.2M tok/s", 1.2e6, "item", None),
        ("600 samples per minute", 10, "item", None),
        ("30 FPS", 30, "item", None),
    ],
)
def test_rates(text, per_s, counts, per):
    figure = parse_figure(text, number)
    assert figure.unit.is_rate
    assert (figure.value / figure.unit.seconds, figure.unit.counts, figure.unit.per) == (per_s, counts, per)


def test_the_header_settles_what_a_cell_leaves_open():
    assert parse_figure("1.2M", number, unit_of("tokens/s")).value == 1.2e6
    assert parse_figure("1.2M", number, unit_of("time")).value == 72
    assert parse_figure("1:10", number, unit_of("time (hours)")).value == 4200
    assert parse_figure("1:10", number, unit_of("time (hh:mm)")).value == 4200
    assert parse_figure("1:10", number, unit_of("time (mm:ss)")).value == 70


@pytest.mark.parametrize("text", ["10-12", ">100", "5 parsecs", "1:75", "3 s 2 h", "45%", "1.2.3", "12 / 14"])
def test_what_is_no_figure(text):
    with pytest.raises(ValueError, match="not a"):
        parse_figure(text, number)


@pytest.mark.parametrize(
    ("text", "status"),
    [("OOM", "oom"), ("CUDA out of memory", "oom"), ("\u2014", "skipped"), ("N/A", "skipped"), ("crashed", "failed")],
)
def test_outcomes(text, status):
    assert outcome(text) == status


@pytest.mark.parametrize(
    ("text", "count", "nodes", "label"),
    [
        ("4.0", 4, None, ""),
        ("1,024", 1024, None, ""),
        ("Single GPU", 1, None, ""),
        ("4\u00d7V100", 4, None, "V100"),
        ("RTX 3090 x2", 2, None, "RTX 3090"),
        ("16 (2 nodes)", 16, 2, ""),
        ("2 nodes x 8 GPUs", 16, 2, ""),
        ("2 nodes, 8 GPUs each", 16, 2, ""),
        ("DDP, 2 GPUs", 2, None, "DDP"),
    ],
)
def test_workers(text, count, nodes, label):
    found = parse_workers(text, number)
    assert (found.count, found.nodes, found.label) == (count, nodes, label)


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("workers", "gpus|GPU count|# of GPUs|numGPUs|n_gpu|WORLD_SIZE|No. of cards|GPU(s)|V100 GPUs"),
        ("nodes", "nodes|nnodes|Machines"),
        ("workers-per-node", "GPUs/node|nproc_per_node"),
        ("batch", "batch|Batch Size|bs|batchsize"),
        ("batch-per-worker", "batch/GPU|per_device_train_batch_size|micro batch|local_batch"),
        ("global-batch", "global batch|Total batch size|effective_batch_size"),
        ("measure", "img/s|images_per_sec|Throughput|time per epoch|step_time_s|s/it|Wall time|batch time (ms)"),
        ("ignore", "efficiency|GPU memory (GB)|GPU hours|Notes|data time (ms)|img/s std|Start time|TFLOP/s"),
    ],
)
def test_column_names(role, names):
    assert {name: recognise(name)[0] for name in names.split("|")} == dict.fromkeys(names.split("|"), role)


@seeded
@given(st.integers(0, 99), st.integers(0, 59), st.integers(1, 59), st.sampled_from(["{}:{:02}:{:02}", "{}h{}m{}s"]))
def test_a_written_time_is_read_back(hours, minutes, seconds, form):
    assert parse_figure(form.format(hours, minutes, seconds), number).value == hours * 3600 + minutes * 60 + seconds


PIECES = ["0", "1", "59", "480", "e9", ".", ",", ":", "-", " ", "h", "ms", "k", "/", "s", "it", "x", "gpus", "(", ")"]


# For an alphabet of its own, Hypothesis would first spend seconds on a table of all Unicode.
CHARACTERS = st.integers(0, 0x24FF).map(chr) | st.integers(32, 126).map(chr)


@seeded
@given(st.lists(CHARACTERS, max_size=20).map("".join) | st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_no_text_crashes_the_parsers(text):
    assert recognise(text)[0]
    with contextlib.suppress(ValueError):
        assert isinstance(parse_figure(text, number).value, float)
    with contextlib.suppress(ValueError):
        assert parse_workers(text, number).count >= 1
