"""The guard's judgements that need no trial."""

import pytest

from orchestrator.guard import connections, findings
from orchestrator.guard.clients import holds_request
from orchestrator.guard.plan import Plan
from orchestrator.guard.surroundings import Permissions
from orchestrator.guard.trial import TrialGuard
from orchestrator.spec.host import Host, Listening

OTHER_NODE = Host(frozenset({"192.0.2.7", "198.51.100.7"}), frozenset({Listening("0.0.0.0", 5432, 1)}))


@pytest.fixture
def permissions(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.guard.surroundings.registered_name", lambda address: "edge-7.cloud.example")
    TrialGuard(tmp_path, tmp_path / "caches").begin([OTHER_NODE])
    findings.record(tmp_path, "resolved", "db.lab.example 203.0.113.5")
    return lambda *reachable: Permissions(Plan("none", tmp_path, tmp_path, [], list(reachable)))


def test_another_node_is_open_but_for_the_servers_that_it_had_before(permissions):
    assert permissions().allow_address("198.51.100.7", 40_000)
    assert not permissions().allow_address("192.0.2.7", 5432)
    assert not permissions().allow_address("192.0.2.8", 40_000)


@pytest.mark.parametrize(
    ("entry", "allowed"),
    [
        ("203.0.113.5", True),
        ("203.0.113.0/24", True),
        ("203.0.113.5:5432", True),
        ("203.0.113.5:80", False),
        ("DB.lab.example", True),
        ("*.lab.example", True),
        ("*.cloud.example", True),
        ("*.other.example", False),
        ("postgres://db.lab.example:5432/runs", True),
        ("*", True),
        ("/run/db.sock", False),
    ],
)
def test_the_ways_to_name_a_host(permissions, entry, allowed):
    assert permissions(entry).allow_address("203.0.113.5", 5432) is allowed


@pytest.mark.parametrize(
    ("method", "path", "held"),
    [
        ("get", "model", False),
        ("POST", "api/datasets/lab/data/paths-info/main", False),
        ("POST", "api/models/lab/model/commit/main", True),
        ("DELETE", "api/models/lab/model/paths-info/main", True),
    ],
)
def test_which_requests_are_held_back(permissions, method, path, held):
    assert holds_request(permissions(), method, f"https://203.0.113.5/{path}") is held


@pytest.mark.parametrize(
    ("line", "reads"),
    [
        ("/usr/bin/curl --connect-timeout 30 --retry 30 -f -s -L https://h/shard.tar", True),
        ("curl -sSLo data.zip http://h/data.zip", True),
        ("wget -qO- -c https://h/data.zip", True),
        ("curl -sX DELETE https://h/model", False),
        ("curl -sd loss=1 https://h/", False),
        ("curl --upload-file model.pt https://h/", False),
        ("curl -K settings https://h/", False),
        ("curl gopher://h/_FLUSHALL", False),
        ("wget --post-file=model.pt https://h/", False),
        ("wget --method=DELETE https://h/", False),
        ("aws s3 cp model.pt s3://bucket", False),
    ],
)
def test_which_commands_only_download(line, reads):
    assert connections.only_downloads(line.split()) is reads
