"""The model of prices, against what physics and the vendors' peaks allow."""

import json
import math

import pytest

from orchestrator.simulated_gpu.gpus import GPUS
from orchestrator.simulation.prices.calls import Call, Tensor
from orchestrator.simulation.prices.roofline import Roofline, read_constants
from orchestrator.sweep.links import read_link

ITEM_BYTES = {"Float": 4, "Half": 2, "BFloat16": 2, "Long": 8}


def tensor(*shape, dtype="BFloat16", strides=None):
    strides = strides or [math.prod(shape[index + 1 :]) for index in range(len(shape))]
    return Tensor(dtype, ITEM_BYTES[dtype], list(shape), strides)


def price(gpu_type, name, result, pointwise=False, tf32=False, **arguments):
    call = Call(name, 1, arguments, dict.fromkeys(arguments, "read"), [result], pointwise, tf32)
    return Roofline(gpu_type, read_constants()).price(call)


def product_s(gpu_type, columns=8192, dtype="BFloat16", **more):
    left, right = tensor(8192, 8192, dtype=dtype), tensor(8192, columns, dtype=dtype)
    return price(gpu_type, "mm", tensor(8192, columns, dtype=dtype), self=left, mat2=right, **more).device_s


@pytest.mark.parametrize(("gpu_type", "peak_tflops"), [("A100-80GB", 312), ("H100", 989), ("B200", 2250)])
def test_a_large_product_comes_near_the_peak(gpu_type, peak_tflops):
    assert 0.55 < 2 * 8192**3 / product_s(gpu_type) / 1e12 / peak_tflops < 0.9


@pytest.mark.parametrize("gpu_type", GPUS)
def test_every_gpu_has_its_links_and_streams_at_most_its_bandwidth(gpu_type):
    gpu = GPUS[gpu_type]
    assert read_link(gpu.link).nominal_bytes_per_s and not read_link(gpu.node_link).nominal_bytes_per_s
    large = tensor(2**28, dtype="Float")
    seconds = price(gpu_type, "add", large, pointwise=True, self=large, other=large).device_s
    assert 0.65 < 3 * large.bytes / seconds / 1e9 / gpu.memory_gb_per_s < 1
    assert product_s(gpu_type, dtype="Half") < product_s(gpu_type, dtype="Float")


def test_a_precision_without_tensor_cores_is_slow():
    assert product_s("V100-16GB") > 5 * product_s("V100-16GB", dtype="Half")
    assert product_s("A100-80GB", dtype="Float") > 5 * product_s("A100-80GB", dtype="Float", tf32=True)
    assert product_s("T4", dtype="Float") == product_s("T4", dtype="Float", tf32=True)


def test_rows_that_are_not_aligned_are_slow():
    assert product_s("A100-80GB", columns=50257) > 1.3 * product_s("A100-80GB", columns=50304)


def test_a_causal_mask_spares_nearly_half():
    heads = tensor(8, 32, 8192, 128)
    full, causal = (
        price("H100", "_scaled_dot_product_cudnn_attention", heads, query=heads, key=heads, value=heads, is_causal=mask)
        for mask in (False, True)
    )
    assert causal.device_s / full.device_s == pytest.approx(0.52, abs=0.02)


def test_a_lookup_does_not_pay_for_its_table():
    small, large = (
        price("H100", "index_select", tensor(64, 1024), self=tensor(rows, 1024), index=tensor(64, dtype="Long"))
        for rows in (100, 10**7)
    )
    assert small == large


def test_an_unknown_operator_is_marked_and_unsure():
    roofline = Roofline("H100", read_constants())
    known = price("H100", "sum", tensor(1), self=tensor(2**24))
    unknown = price("H100", "_cdist_forward", tensor(1), x1=tensor(2**24))
    assert (known.unpriced, unknown.unpriced) == (False, True)
    assert roofline.error(unknown) > 3 * roofline.error(known)


def test_a_description_gives_a_call():
    vector = tensor(4)._asdict()
    fields = {"name": "aten::add_", "launches": 1, "results": [], "pointwise": True}
    arguments = [["self", "changed", vector], ["other", "read", vector], ["alpha", "read", None]]
    call = Call.parse(json.dumps(fields | {"arguments": arguments}), True, False)
    assert (call.name, call.inputs, call.outputs, call.tf32) == ("add_", [tensor(4)] * 2, [tensor(4)], True)
