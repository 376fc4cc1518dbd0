"""Ray's real autoscaler, with its provider that starts nodes as processes on this machine."""

import json

import pandas as pd
import pytest

from tests.ray_head import free_port, head, write_sweep

HEAD_ID = "f" * 51 + "00000"
CONFIG = {
    "cluster_name": "test",
    "max_workers": 1,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "spare": {"resources": {"CPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 1},
    },
    "auth": {},
    "idle_timeout_minutes": 5,
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{stage}_commands": [] for stage in ("initialization", "setup", "head_setup", "worker_setup")},
    **{f"{role}_start_ray_commands": [] for role in ("head", "worker")},
}
ENV = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
ENV |= {"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}


def autoscaled_head(folder):
    """A head with one CPU, to which the autoscaler can add one more such node."""
    port, config = free_port(), folder / "cluster.json"
    config.write_text(json.dumps(CONFIG | {"provider": CONFIG["provider"] | {"gcs_address": f"127.0.0.1:{port}"}}))
    return head("--num-cpus=1", f"--autoscaling-config={config}", settings=ENV, port=port)


@pytest.mark.slow
def test_it_waits_for_the_nodes_that_can_come_and_skips_what_cannot(tmp_path):
    sweep = write_sweep(tmp_path, workers=[1, 2, 4], repeats=1, timeout=120)
    with autoscaled_head(tmp_path) as cluster:
        done = cluster.orchestrator("run", sweep, "--output", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert "Asking the autoscaler for more nodes" in done.stderr
    trials = pd.read_parquet(tmp_path / "out/trials.parquet").set_index("workers")
    assert trials["status"].to_dict() == {1: "ok", 2: "ok", 4: "skipped"}
    assert trials["nodes"][2] == 2


@pytest.mark.slow
def test_tune_waits_for_its_nodes_too(tmp_path):
    sweep = write_sweep(tmp_path, workers=2, timeout=120, watch=0.2)
    with autoscaled_head(tmp_path) as cluster:
        done = cluster.orchestrator("tune", sweep, "--budget", "45s", "--output", tmp_path / "out")
    assert (tmp_path / "out/trials.parquet").exists(), done.stderr
    first = pd.read_parquet(tmp_path / "out/trials.parquet").iloc[0]
    assert first["status"] == "ok"
    assert first["nodes"] == 2
