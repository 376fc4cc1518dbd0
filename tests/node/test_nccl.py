"""NCCL's settings and its log, whose lines here follow the formats in its source."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.measure.transport import name_transport
from orchestrator.node import nccl
from orchestrator.spec.report import Report, Trained
from orchestrator.trial.trial import Process
from tests.notes import codes
from tests.trials import make_trial

TRIAL = make_trial(device="gpu", workers=2)
RING = "Pattern 4, crossNic 0, nChannels 12, bw 20.000000/20.000000, type {}/PIX, sameChannels 1"
P2P = "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read"
SHM = "Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"
NET = "Channel 01/0 : 1[1] -> 2[0] [send] via NET/{}/0"


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.setattr(nccl, "SYSTEM_SETTINGS", tmp_path / "nccl.conf")
    monkeypatch.setattr(nccl, "ADAPTERS", tmp_path / "adapters")


def concluded(folder, lines, nodes=1, other_rank=()):
    os.environ.update(nccl.environment(Process(TRIAL, "", "", {}), folder))
    path = Path(os.environ["NCCL_DEBUG_FILE"].replace("%p", str(os.getpid())))
    path.write_text("".join(f"host:7:7 [0] NCCL INFO {line}\n" for line in lines))
    report = Report(trained=Trained(transport="nccl"))
    name_transport(TRIAL.resources, SimpleNamespace(nodes=nodes, gather=lambda own: [own, other_rank]), report)
    return report.trained.transport, codes(report.warnings)


@pytest.mark.parametrize(
    ("lines", "nodes", "transport", "warning"),
    [
        ([RING.format("NVL"), "Using network Socket", P2P], 1, "nccl (NVLink)", None),
        ([RING.format("PXB"), P2P], 1, "nccl (PCIe)", None),
        ([P2P], 1, "nccl (peer to peer)", None),
        ([RING.format("SYS"), SHM], 1, "nccl (host memory)", "trial.nccl_host_memory"),
        ([NET.format("Socket")], 1, "nccl (TCP)", "trial.nccl_tcp_inside_node"),
        ([NET.format("Socket")], 2, "nccl (TCP)", None),
        ([RING.format("NVL"), P2P, NET.format("IBext_v8") + "/GDRDMA"], 2, "nccl (InfiniBand, NVLink)", None),
        (["NET/IB : Using [0]mlx5_0:1/RoCE [RO]; OOB eth0", NET.format("IB")], 2, "nccl (RoCE)", None),
        ([NET.format("AWS Libfabric")], 2, "nccl (AWS Libfabric)", None),
        (["words of a later release"], 2, "nccl", None),
    ],
)
def test_the_transport_is_read_from_the_log(tmp_path, lines, nodes, transport, warning):
    found, warnings = concluded(tmp_path, lines, nodes)
    assert found == transport
    assert warnings == ([warning] if warning else [])


def test_links_that_only_another_rank_uses_are_named(tmp_path):
    assert concluded(tmp_path, [RING.format("NVL"), P2P], 2, ["TCP"])[0] == "nccl (NVLink, TCP)"


@pytest.mark.parametrize(("state", "warned"), [("4: ACTIVE", True), ("1: DOWN", False)])
def test_tcp_beside_a_live_adapter_is_a_fallback(tmp_path, state, warned):
    (port := tmp_path / "adapters/mlx5_0/ports/1").mkdir(parents=True)
    (port / "state").write_text(state)
    assert ("trial.nccl_tcp_despite_adapters" in concluded(tmp_path, [NET.format("Socket")], nodes=2)[1]) == warned


def test_the_users_own_log_is_kept_and_read(tmp_path):
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=f"{tmp_path}/mine.%p")
    assert concluded(tmp_path, [NET.format("IB")], nodes=2)[0] == "nccl (InfiniBand)"
    assert [path.stem for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("file", ["nccl.conf", ".nccl.conf", "elsewhere"])
def test_an_interface_in_a_settings_file_is_not_overridden(tmp_path, file):
    if file == "elsewhere":
        os.environ["NCCL_CONF_FILE"] = str(tmp_path / file)
    process = Process(TRIAL, "", "", {"NCCL_SOCKET_IFNAME": "=eth0"})
    (tmp_path / file).write_text("#NCCL_SOCKET_IFNAME=ib0\n")
    assert nccl.environment(process, tmp_path)["NCCL_SOCKET_IFNAME"] == "=eth0"
    (tmp_path / file).write_text("NCCL_SOCKET_IFNAME=ib0\n")
    assert "NCCL_SOCKET_IFNAME" not in nccl.environment(process, tmp_path)
