import json

from orchestrator.node.ranks import Allocation, lay_out
from tests.trials import make_trial

SITES = [
    Allocation("10.0.0.1", 2, range(100, 120), ["4", "5"], "eth1"),
    Allocation("10.0.0.2", 1, range(100, 120), ["0"], "ib0"),
]


def environments(**settings):
    return [{p.name: p.env for p in site} for site in lay_out(make_trial(workers=3, device="gpu", **settings), SITES)]


def test_ranks_across_nodes():
    first, second = environments()
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME")
    assert [first["rank 1"][name] for name in names] == ["1", "1", "3", "10.0.0.1", "4,5", "=eth1"]
    assert [second["rank 2"][name] for name in names] == ["2", "0", "3", "10.0.0.1", "0", "=ib0"]


def test_parameter_servers_see_no_gpu_and_each_worker_its_own():
    first, second = environments(backend="tf-parameter-server", options={"servers": 2})
    assert {name: env["CUDA_VISIBLE_DEVICES"] for name, env in (first | second).items()} == {
        "the coordinator": "4",
        "worker 0": "4",
        "worker 1": "5",
        "worker 2": "0",
        "server 0": "",
        "server 1": "",
    }
    cluster = json.loads(second["server 1"]["TF_CONFIG"])["cluster"]
    assert len({address for addresses in cluster.values() for address in addresses}) == 6
