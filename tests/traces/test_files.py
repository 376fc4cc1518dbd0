"""Traces are found in the usual folders, read whatever their size, and refused clearly if they are cut or foreign."""

import gzip
import json

import pytest

import orchestrator
from orchestrator.errors import InputError
from orchestrator.traces import stream
from orchestrator.traces.files import trace_files
from tests.traces.made_up import MS, data_parallel, trained

TEXT = trained(lambda process: process.kernel(MS), steps=300).text()


@pytest.mark.parametrize("block_bytes", [300, 4099, 1 << 22])
@pytest.mark.parametrize("as_list", [False, True])
def test_blocks_may_end_anywhere(tmp_path, monkeypatch, block_bytes, as_list):
    monkeypatch.setattr(stream, "BLOCK_BYTES", block_bytes)
    events = [{"ph": "X", "name": 'é }, {"ph": ]', "args": {"n": [{"a": n}, {"b": n}]}} for n in range(200)]
    document = events if as_list else {"a": 1, "traceEvents": events, "after": [{"b": 1}, {"c": 2}]}
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(document, ensure_ascii=False))
    reader = stream.TraceStream(path)
    assert [event for block in reader for event in block] == events
    assert reader.header == ({} if as_list else {"a": 1, "after": [{"b": 1}, {"c": 2}]})


@pytest.mark.parametrize("slip", ['"bandwidth": inf', '"occupancy": N/A', '"group": ', r'"file": "C:\Users\x.py"'])
def test_the_profilers_own_slips_are_mended(tmp_path, slip):
    path = tmp_path / "trace.json"
    path.write_text(TEXT.replace('"device": 0', f'{slip}, "device": 0'))
    assert orchestrator.load(path).summary().steps == 300


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("cut.json", TEXT[:50_000].encode(), "cut short"),
        ("cut.json.gz", gzip.compress(TEXT.encode())[:3000], "cut short"),
        ("worker.1.pt.trace.json", b"", "no traceEvents"),
        ("table.json.gz", gzip.compress(b'{"workers": [1, 2]}'), "no traceEvents"),
        ("browser.json", b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "a", "ts": 1}]}', "no operator or kernel"),
        ("odd.json", b'{"traceEvents": [1, 2]}', "not as torch.profiler writes"),
        ("odd.json", TEXT.replace('"dur": 1000.0', '"dur": "long"').encode(), "not as torch.profiler writes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cut_or_foreign_file_is_refused(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{reason}"):
        orchestrator.load(tmp_path / name)


def test_a_file_past_the_limit_is_refused_before_it_is_read(tmp_path):
    path = tmp_path / "huge.json"
    with path.open("w") as file:
        file.write(TEXT[:1000])
        file.truncate(stream.MAX_BYTES + 1)
    with pytest.raises(InputError, match="too large"):
        orchestrator.load(path)


def test_of_tensorboards_folder_the_last_cycle_is_read(tmp_path):
    for time, steps in [(1700000000, 3), (1700000050, 4)]:
        for rank, process in enumerate(data_parallel(lambda process, *_: process.kernel(MS), ranks=2, steps=steps)):
            process.write(tmp_path / "run" / f"node_{rank}.{time}.pt.trace.json.gz")
    (tmp_path / "run" / "config.json").write_text("{}")
    answer = orchestrator.load(tmp_path).summary()
    assert (len(answer.ranks), answer.steps) == (2, 4)
    assert answer.warnings[0].code == "trace.earlier_cycles"


def test_timings_are_not_taken_for_traces(tmp_path):
    (tmp_path / "timings.json").write_text('[{"workers": 1, "samples_per_s": 10}]')
    (tmp_path / "profile").mkdir()
    (tmp_path / "profile" / "trace.json").write_text(TEXT)
    assert trace_files([tmp_path]) == trace_files([tmp_path / "timings.json"]) == []
