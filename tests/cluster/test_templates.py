import json
import re
import shlex
import shutil
import subprocess
import tomllib
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
import yaml

from orchestrator.sweep.reading import read_sweep
from tests.needs import ROOT, require

CLUSTER = ROOT / "cluster"


def test_shellcheck_finds_nothing():
    require(shutil.which("shellcheck"), "needs shellcheck")
    scripts = [*CLUSTER.glob("*.sh"), CLUSTER / "slurm.sbatch"]
    checked = subprocess.run(["shellcheck", "--external-sources", *scripts], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_the_vm_file_follows_rays_schema_and_installs_every_dependency():
    config = yaml.safe_load((CLUSTER / "vm-cluster.yaml").read_text())
    schema = Path(find_spec("ray").origin).parent / "autoscaler/ray-schema.json"
    jsonschema.validate(config, json.loads(schema.read_text()))

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {*project["dependencies"], *project["optional-dependencies"]["gpu"]}
    _, _, ray, *others = shlex.split(config["setup_commands"][0])
    assert set(others) == {each for each in wanted if not each.startswith("ray[")}
    assert f":{ray.partition('==')[2]}-" in config["docker"]["image"]
    # These are the two values for which Ray picks an image from 2022.
    for kind in config["available_node_types"].values():
        assert kind["node_config"].get("ImageId", "").lower() not in ("", "latest_dlami")


def test_the_image_finds_gkes_driver_and_infiniband():
    lines = (CLUSTER / "Dockerfile").read_text().replace("\\\n", "")
    assert re.search(r"^ENV .*LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib64", lines, re.M)
    assert {"libibverbs1", "ibverbs-providers"} <= set(re.search(r"apt-get install ([^&]*)", lines)[1].split())


def test_the_parts_of_the_ray_job_agree(tmp_path):
    job, files, claim = yaml.safe_load_all((CLUSTER / "rayjob.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    head = cluster["headGroupSpec"]["template"]["spec"]
    mounts = {mount["name"]: mount["mountPath"] for mount in head["containers"][0]["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in head["volumes"]}
    _, _, sweep_path, _, output = job["spec"]["entrypoint"].split()
    assert volumes["sweep"]["configMap"]["name"] == files["metadata"]["name"]
    assert volumes["results"]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert Path(output).is_relative_to(mounts["results"])
    assert f"RAY_VERSION={cluster['rayVersion']}\n" in (CLUSTER / "Dockerfile").read_text()

    (tmp_path / "sweep.yaml").write_text(files["data"][str(Path(sweep_path).relative_to(mounts["sweep"]))])
    (group,) = cluster["workerGroupSpecs"]
    gpus = group["replicas"] * int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert max(read_sweep(tmp_path / "sweep.yaml").workers) == gpus


@pytest.mark.parametrize("arguments", [[], ["up", "zero"], ["up", "2", "fast"], ["shape"], ["exec", "0", "true"]])
def test_the_lab_refuses_a_bad_command_before_making_anything(arguments):
    env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LAB_NAME": "neverup"}
    refused = subprocess.run([CLUSTER / "lab.sh", *arguments], env=env, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert not Path("/run/orchestrator-lab/neverup").exists()
