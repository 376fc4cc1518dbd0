"""Each GPU's shares of its peaks, from published timings of single operators."""

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar

from orchestrator.simulated_gpu.gpus import GPUS
from orchestrator.simulation.prices.products import attention_flops, product_flops
from orchestrator.simulation.prices.roofline import KERNEL_S, peak_rate, roofline_s

TYPES = {gpu.name: gpu_type for gpu_type, gpu in GPUS.items()}
OTHER_CARDS = {"Tesla V100-PCIE-32GB": ("V100-32GB", 14 / 15.7), "NVIDIA A100-PCIE-40GB": ("A100-40GB", 1)}
"""Cards with a simulated one's chip and memory, and the share of its peak that they have."""
MOST_ROWS = 3000


def shares(data, usual_memory_share):
    """Return the shares that were timed, by GPU, and print how well each explains its timings."""
    folder = data / "operators"
    found = {gpu_type: {} for gpu_type in GPUS}
    sums = pd.read_csv(folder / "neusight_elem.csv.gz").query("OPName == 'add'")
    for gpu_type, _, rows in _by_gpu(sums, "Device"):
        rates = 12 * rows.B * rows.H / (rows.Latency / 1000)
        found[gpu_type]["memory"] = float(rates.median() / GPUS[gpu_type].memory_gb_per_s / 1e9)

    def fit(name, unit, gpu_type, flops, size_bytes, latency_ms):
        bandwidth = GPUS[gpu_type].memory_gb_per_s * 1e9 * found[gpu_type].get("memory", usual_memory_share)
        arithmetic_s = np.array(flops) / peak_rate(gpu_type, unit)

        def misses(share):
            return np.abs(
                np.log((KERNEL_S + roofline_s(arithmetic_s / share, size_bytes / bandwidth)) * 1000 / latency_ms)
            )

        share = minimize_scalar(lambda share: misses(share).mean(), bounds=(0.1, 1.5)).x
        found[gpu_type][name] = float(share)
        median, worst = np.expm1(np.quantile(misses(share), (0.5, 0.9)))
        print(f"{gpu_type} {name}: {share:.2f} of the peak; misses by {median:.0%}, and {worst:.0%} at the 90th")

    # Training's products are large in every dimension. The others are those of decoding.
    products = pd.read_csv(folder / "aiconfigurator_gemm.csv.gz").query("m >= 512 and n >= 256 and k >= 256")
    linear = pd.read_csv(folder / "neusight_linear.csv.gz")
    linear = linear.assign(
        m=linear.B * linear.M, n=linear.N, k=linear.K, latency_ms=linear.Latency, device=linear.Device
    )
    for table, name, unit, item_bytes in ((products, "matmul", "half", 2), (linear, "fp32", "fp32", 4)):
        for gpu_type, peak_share, rows in _by_gpu(table, "device"):
            flops = [product_flops(row.m, row.n, row.k, 1, GPUS[gpu_type]) / peak_share for row in rows.itertuples()]
            size_bytes = item_bytes * (rows.m * rows.k + rows.n * rows.k + rows.m * rows.n)
            fit(name, unit, gpu_type, flops, size_bytes, rows.latency_ms)

    attention = pd.read_csv(folder / "aiconfigurator_attention.csv.gz").fillna({"window_size": 0})
    attention = attention.query("window_size == 0 and head_dim <= 128 and 256 <= isl <= 16384 and latency_ms > 0.1")
    for gpu_type, _, rows in _by_gpu(attention, "device"):
        heads = rows.batch_size * rows.num_heads
        flops = [attention_flops(*shape, True) for shape in zip(heads, rows.isl, rows.isl, rows.head_dim, strict=True)]
        size_bytes = 4 * rows.batch_size * rows.isl * rows.head_dim * (rows.num_heads + rows.num_key_value_heads)
        fit("attention", "attention", gpu_type, flops, size_bytes, rows.latency_ms)
    return found


def _by_gpu(table, column):
    for name, rows in table.groupby(column):
        gpu_type, peak_share = OTHER_CARDS.get(name, (TYPES.get(name), 1))
        if gpu_type:
            yield gpu_type, peak_share, rows.sample(min(len(rows), MOST_ROWS), random_state=0)
