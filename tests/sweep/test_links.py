import json

import pandas as pd
import pytest

from benchmarks.link_model import PRESETS, TIMINGS, errors
from orchestrator.errors import InputError
from orchestrator.spec.link import Link
from orchestrator.sweep.links import read_link


@pytest.mark.parametrize(
    ("collective", "gloo", "sent"),
    [
        ("all_reduce", False, 1.5),
        ("all_gather", True, 0.75),
        ("reduce_scatter", False, 0.75),
        ("reduce_scatter", True, 1.5),
        ("broadcast", False, 1),
        ("broadcast", True, 2),
    ],
)
def test_what_each_collective_sends_among_four(collective, gloo, sent):
    assert Link("", 100, 0).seconds(collective, 100, 4, 4, gloo) == pytest.approx(sent)


def test_between_exactly_two_nodes_nccl_sends_the_buffer_once():
    link = read_link("10Gbit")
    two, four = (link.seconds("all_reduce", 1e10, 16, nodes) * 1.25e9 * 0.94 / 1e10 for nodes in (2, 4))
    assert (two, four) == pytest.approx((1, 1.875), rel=0.001)


def test_a_faster_wire_is_never_slower_but_gives_less_of_its_rate():
    rates = [1e9 / read_link(f"{gbit}Gbit").seconds("all_reduce", 1e9, 2, 2) for gbit in range(1, 400)]
    assert rates == sorted(rates) and rates[99] == pytest.approx(0.65 * 12.5e9, rel=0.01)


def test_doctors_file_gives_the_link_of_the_kind_asked_for(tmp_path):
    rows = [
        {"device": "cpu", "workers": 2, "nodes": nodes, "message_bytes": size, "all_reduce_s": 0.001 + size / rate}
        for nodes, rate in ((1, 1e9), (2, 1e7))
        for size in (4, 10**8)
    ]
    (path := tmp_path / "d.json").write_text(json.dumps({"links": rows}), encoding="utf-16")
    times = [read_link(str(path), flag).seconds("all_reduce", 1e8, 2) for flag in ("--node-link", "--link")]
    assert times == pytest.approx([0.101, 10.001], rel=0.02)
    for text, message in (("{}", "not the output of `doctor"), ('{"links": []}', "no timed all-reduce")):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            read_link(str(path))


@pytest.mark.skipif(not TIMINGS.exists(), reason="the published timings are not in ../shared/data")
@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_gives_the_timings_that_it_was_fitted_to(name):
    table = pd.read_csv(TIMINGS).query(PRESETS[name]).query("size_bytes >= 1e6 and collective != 'all_to_all'")
    assert pd.Series(abs(errors(read_link(name), table))).median() < (0.3 if name == "nvlink2" else 0.15)


def test_gloo_adds_its_threads_time_and_gathers_slowly_between_two():
    link = read_link("1Gbit")
    added = [link.seconds("all_reduce", 4, n, n, True) - link.seconds("all_reduce", 4, n, n) for n in (2, 4, 16)]
    assert added == pytest.approx([0.001, 0.003, 0.003])
    over = [link.seconds("all_gather", 1e10, n, n, True) / link.seconds("all_gather", 1e10, n, n) for n in (2, 4)]
    assert over == pytest.approx([1.4, 1], rel=0.001)
