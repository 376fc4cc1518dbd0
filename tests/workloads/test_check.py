"""What is wrong with a built-in's settings is found before any work, with no framework."""

import subprocess
import sys

import pytest

from orchestrator import InputError
from orchestrator.workloads import WORKLOADS, check
from tests.needs import ROOT
from tests.workloads.sample_data import write_images, write_table


@pytest.mark.parametrize(
    ("name", "size", "params", "message"),
    [
        ("mlp", 0, {}, "width of the hidden layers in mlp, must be a whole number, 1 or more, not 0"),
        ("mlp", "large", {}, "not 'large'"),
        ("mlp", None, {"layers": 2}, "no param 'layers'. It has .*depth"),
        ("mlp", None, {"depth": True}, "params.depth must be a whole number"),
        ("cnn", None, {"feed": "tf.data"}, "params.feed must be pipeline"),
        ("cnn", None, {"image_size": 8}, "16 or more"),
        ("resnet", None, {"depth": 20}, "no depth 20. Use 10, 18"),
        ("mlp", None, {"data": "absent.csv"}, "there is no .*absent.csv"),
        ("mlp", None, {"data": "table.csv", "label": "colour"}, "column 'colour'"),
        ("mlp", None, {"data": "table.csv", "classes": 4}, "table.csv decides it"),
        ("mlp", None, {"data": "images"}, "cannot be read as Parquet"),
        ("resnet", None, {"data": "table.csv"}, "reads a folder of images"),
        ("resnet", None, {"data": "empty"}, "holds no images"),
    ],
)
def test_refusals(tmp_path, name, size, params, message):
    write_table(tmp_path / "table.csv")
    write_images(tmp_path / "images")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        check(name, size, params, tmp_path)


def test_good_settings_pass_without_a_framework(tmp_path):
    write_table(tmp_path / "table.csv")
    write_images(tmp_path / "images")
    good = [(name, workload.model_size, workload.params) for name, workload in WORKLOADS.items()]
    good += [("mlp", None, {"data": "table.csv"}), ("cnn", None, {"data": "images"})]
    code = f"""
import sys
from orchestrator.workloads import check
for settings in {good!r}:
    check(*settings, {str(tmp_path)!r})
print(sorted({{"torch", "tensorflow", "keras"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "[]"
