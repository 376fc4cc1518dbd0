"""Prints what a GPU does, as JSON. The simulated GPU must match what is `claimed`, and only estimates the `nominal`."""

import json
import time

import torch
from gpt2 import training_steps
from torch.nn.attention import SDPBackend

CYCLES = 10**9  # About half a second.
MIB = 2**20


def device_seconds(action):
    """Time the action behind other work, so that neither the host's delay nor an idle clock counts."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(CYCLES)
    start.record()
    action()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def blocks_the_host(action):
    action()  # The first use of a kernel loads it, which may wait.
    torch.cuda.synchronize()
    began = time.perf_counter()
    torch.cuda._sleep(CYCLES)
    action()
    returned_s = time.perf_counter() - began
    torch.cuda.synchronize()
    return returned_s > (time.perf_counter() - began) / 2


def host_waits():
    device, pinned, pageable = torch.ones(MIB, device="cuda"), torch.ones(MIB, pin_memory=True), torch.ones(MIB)
    actions = {
        "item": lambda: device[0].item(),
        "nonzero": lambda: device[:4].nonzero(),
        "sum": lambda: device[:4].sum(),
        "a blocking upload": lambda: device.copy_(pinned),
        "a pageable upload": lambda: device.copy_(pageable, non_blocking=True),
        "a pinned upload": lambda: device.copy_(pinned, non_blocking=True),
    }
    return {f"the host waits for {name}": blocks_the_host(action) for name, action in actions.items()}


def attention_kernels():
    kernels = {}
    for dtype in (torch.float32, torch.float16):
        query = torch.empty(2, 8, 1024, 64, dtype=dtype, device="cuda", requires_grad=True)
        for key_heads in (8, 2):
            key = query[:, :key_heads]
            choice = torch._fused_sdp_choice(query, key, key, is_causal=True, enable_gqa=key_heads < 8)
            kernels[f"attention in {dtype} with {key_heads} key heads of 8"] = SDPBackend(choice).name
    return kernels


def training_memory():
    torch.cuda.reset_peak_memory_stats()
    steps = training_steps(batch=2)
    for _ in range(3):
        next(steps)
    return {
        "GPT-2's peak allocated MiB": torch.cuda.max_memory_allocated() / MIB,
        "GPT-2's peak reserved MiB": torch.cuda.max_memory_reserved() / MIB,
    }


def upload_gb_per_s():
    pinned = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    device = pinned.cuda()
    return pinned.nbytes / device_seconds(lambda: device.copy_(pinned, non_blocking=True)) / 1e9


def main():
    free, total = torch.cuda.mem_get_info()
    properties = torch.cuda.get_device_properties(0)
    claimed = {
        "capability": [properties.major, properties.minor],
        "multiprocessors": properties.multi_processor_count,
        "memory MiB": total / MIB,
    }
    claimed |= training_memory() | attention_kernels() | host_waits()
    nominal = {
        "context MiB": (total - free) / MIB,
        "clock MHz": CYCLES / device_seconds(lambda: torch.cuda._sleep(CYCLES)) / 1e6,
        "upload GB/s": upload_gb_per_s(),
    }
    print(json.dumps({"claimed": claimed, "nominal": nominal}))


if __name__ == "__main__":
    main()
