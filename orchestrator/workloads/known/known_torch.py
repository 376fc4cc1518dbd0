"""PyTorch jobs with known answers, some of which they give as their loss. Run as a script, it trains a plain loop."""

import gc
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from orchestrator import Context, TorchJob
from orchestrator.errors import Unsupported

SIDE = 256  # of a matrix that is large enough for tensor cores


def kernel(device: str, seconds: float) -> Callable[[], None]:
    """Return a function that keeps the device busy for `seconds`: it sleeps on a CPU, and queues a kernel on a GPU.

    The kernel is calibrated with the host's clock, independently of the one that the meter uses.
    """
    if device == "cpu":
        return partial(time.sleep, seconds)
    spin, cycles = torch.cuda._sleep, 10**8  # noqa: SLF001
    for _ in range(8):  # while the GPU's clock rises
        torch.cuda.synchronize()
        began = time.monotonic()
        spin(cycles)
        torch.cuda.synchronize()
        cycles = int(cycles * seconds / (time.monotonic() - began))
    return partial(spin, cycles)


def loader(batch: int, stall_s: float = 0, **more: Any) -> Any:
    """Return a `DataLoader` of random rows that sleeps for `stall_s` in each batch."""

    def collate(rows: list[Any]) -> Any:
        time.sleep(stall_s)
        return torch.stack(rows)

    return DataLoader(torch.rand(1000 * batch, 1), batch, collate_fn=collate, **more)


def _job(ctx: Context, value: Callable[[], Any], **loading: Any) -> TorchJob:
    """Build a tiny job whose loss is `value()`. `loading` is passed to `loader`."""
    data = loader(ctx.batch_per_worker, **loading)
    return TorchJob(torch.nn.Linear(1, 1), data, lambda model, batch: 0 * model(batch).float().sum() + (value() or 0))


def timed(ctx: Context) -> TorchJob:
    """Build a job whose steps keep the device busy for `params.planted_s`."""
    return _job(ctx, kernel(ctx.device, ctx.params["planted_s"]))


def stalled(ctx: Context) -> TorchJob:
    """Build a job whose data loading sleeps for `params.planted_s` in each batch."""
    return _job(ctx, lambda: 0, stall_s=ctx.params["planted_s"])


def too_large(ctx: Context) -> TorchJob:
    """Build a job that runs out of memory in its first step."""
    return _job(ctx, lambda: torch.empty(2**48, device=ctx.device).numel())


def forked(ctx: Context) -> TorchJob:
    """Build a job whose loss is 1 if its process was forked from the launcher, which `gc.freeze` gives away.

    Its loader forks again, after CUDA has started.
    """
    return _job(ctx, lambda: gc.get_freeze_count() > 10_000, num_workers=1, multiprocessing_context="fork")


def mantissa_bits(ctx: Context) -> TorchJob:
    """Build a job whose loss is the number of mantissa bits that survive a matrix product."""
    if ctx.params["needs_ampere"] and ctx.device != "cpu" and torch.cuda.get_device_capability() < (8, 0):
        raise Unsupported("this GPU is older than Ampere.")
    identity = torch.eye(SIDE, device=ctx.device)
    values = (1 + 0.5 ** torch.arange(1, SIDE + 1, device=ctx.device).clamp(max=23).double()).float().diag()
    return _job(ctx, lambda: ((values @ identity).float() == values).diagonal()[:23].sum())


def averaged(ctx: Context) -> TorchJob:
    """Build a job in which rank r's gradient is -(r + 1), so that rank 0's second loss is the ranks' mean."""
    gradient = torch.tensor(-1.0 - ctx.rank, device=ctx.device)
    if ctx.workers == 1 and ctx.device != "cpu":  # One worker syncs nothing, but NCCL must still load and run.
        dist.init_process_group("nccl")
        dist.all_reduce(gradient)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    data = [torch.ones(ctx.batch_per_worker, 1)]
    return TorchJob(model, data, lambda model, ones: model(ones).mean() * gradient, partial(torch.optim.SGD, lr=1))


def train(device: str, batch: int, planted_s: float) -> None:
    """Run a plain training loop in which each fetch, and each step's computation, takes `planted_s`."""
    model, work = torch.nn.Linear(1, 1).to(device), kernel(device, planted_s)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for rows in loader(batch, planted_s):
        loss = model(rows.to(device)).square().mean()
        work()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # so that the stall does not hide behind the kernel


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
