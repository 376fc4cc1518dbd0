"""Makes one table of a trace's events, whichever release of the profiler wrote it, for CUDA or for ROCm."""

import re
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.errors import InputError
from orchestrator.traces.stream import TraceStream


class Kind(IntEnum):
    KERNEL = 0
    FILL = 1
    COPY = 2
    RUNTIME = 3
    """A call of CUDA or HIP on the host, such as a launch."""
    OPERATOR = 4
    LABEL = 5
    """A range that `record_function` marked."""
    PYTHON = 6
    OVERHEAD = 7
    """The profiler's own work."""


_KINDS = {
    "kernel": Kind.KERNEL,
    "gpu_memset": Kind.FILL,
    "gpu_memcpy": Kind.COPY,
    "cuda_runtime": Kind.RUNTIME,
    "cuda_driver": Kind.RUNTIME,
    "cpu_op": Kind.OPERATOR,
    "user_annotation": Kind.LABEL,
    "python_function": Kind.PYTHON,
    "overhead": Kind.OVERHEAD,
    # The names of 2021.
    "Kernel": Kind.KERNEL,
    "Memset": Kind.FILL,
    "Memcpy": Kind.COPY,
    "Runtime": Kind.RUNTIME,
    "Operator": Kind.OPERATOR,
}
_NUMBERS = {category: int(kind) for category, kind in _KINDS.items()}
_COLUMNS = ("kind", "name", "thread", "start", "duration", "correlation", "detail")
_RANK_IN_NAME = re.compile(r"rank[ _-]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Trace:
    """What one process recorded."""

    path: Path
    events: pd.DataFrame
    """`kind`, `name`, `thread`, `start`, `end`, `correlation` and `detail`. Times are in seconds from `began_s`.

    On a device, `thread` is the device's number and `detail` the ranks of a collective. An operator's `detail` is its
    call stack, in the format of 2021.
    """
    began_s: float
    """By the clock of its machine."""
    rank: int | None
    world_size: int | None
    gpus: dict[int, str]
    """The machine's GPUs, by number."""

    def of_kind(self, *kinds: Kind) -> pd.DataFrame:
        return self.events[self.events["kind"].isin(kinds)]


def matches(names: pd.Series, pattern: str) -> np.ndarray:
    """Return for each of these names whether the pattern occurs in it."""
    search = re.compile(pattern).search
    codes, distinct = pd.factorize(names)
    return np.array([bool(search(name)) for name in distinct], dtype=bool)[codes]


def read(path: Path) -> list[Trace]:
    """Read a file. It gives one trace, unless it joins several ranks as those of `run --trace` do."""
    stream = TraceStream(path)
    table = _Table()
    try:
        for events in stream:
            table.add(events)
        return table.traces(path, stream.header)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path}: its events are not as torch.profiler writes them ({type(error).__name__}: {error}). "
            "Give the file as it was exported."
        ) from None


class _Table:
    """Collects events as rows of numbers, with each distinct text stored once."""

    def __init__(self) -> None:
        self._blocks = [np.empty((0, len(_COLUMNS)))]
        self._texts: dict[str, int] = defaultdict(count().__next__)
        self._threads: dict[tuple[Any, Any], int] = defaultdict(count().__next__)
        self._rank_of_process: dict[Any, int] = {}

    def add(self, events: list[Any]) -> None:
        texts, threads = self._texts, self._threads
        last_on_device = int(Kind.COPY)
        rows = []
        for event in events:
            kind = _NUMBERS.get(event.get("cat"))
            if kind is None or event.get("ph") != "X":
                if event.get("name") == "process_name":
                    self._name_process(event)
                continue
            args = event.get("args") or {}
            if kind <= last_on_device:
                thread = (event["pid"], ("device", args.get("device", event["pid"])))
                detail = str(args.get("Process Group Ranks", ""))
            else:
                thread = (event["pid"], event["tid"])
                detail = args.get("Call stack", "")
            name, correlation = texts[event["name"]], args.get("correlation", -1)
            rows.append((kind, name, threads[thread], event["ts"], event.get("dur", 0), correlation, texts[detail]))
        self._blocks.append(np.array(rows, dtype=float).reshape(-1, len(_COLUMNS)))

    def traces(self, path: Path, header: dict[str, Any]) -> list[Trace]:
        rows = pd.DataFrame(np.concatenate(self._blocks), columns=_COLUMNS, copy=False)
        self._blocks.clear()
        rows = rows[np.isfinite(rows["start"] + rows["duration"]) & (rows["duration"] >= 0)]
        if rows.empty:
            raise InputError(
                f"{path}: holds no operator or kernel of PyTorch's profiler. Give a file that "
                "torch.profiler.profile exported after some steps of training."
            )
        distributed = header.get("distributedInfo") or {}
        gpus = {gpu.get("id"): str(gpu.get("name")) for gpu in header.get("deviceProperties") or ()}
        base_s = float(header.get("baseTimeNanoseconds", 0)) / 1e9

        rank_of_thread = np.array([self._rank_of_process.get(process, -1) for process, _ in self._threads])
        ranks = rank_of_thread[rows["thread"].astype(int)]
        if len(set(self._rank_of_process.values())) > 1 and (ranks >= 0).all():
            by_rank: dict[int | None, pd.DataFrame] = {int(rank): part for rank, part in rows.groupby(ranks)}
        else:
            by_rank = {_whole_number(distributed.get("rank")): rows}
        world_size = _whole_number(distributed.get("world_size"))
        traces = []
        for rank, part in by_rank.items():
            began_us = float(part["start"].median())  # A few events can have a time of 0.
            traces.append(Trace(path, self._events(part, began_us), base_s + began_us / 1e6, rank, world_size, gpus))
        return traces

    def _events(self, rows: pd.DataFrame, began_us: float) -> pd.DataFrame:
        texts = pd.CategoricalDtype(pd.Index(list(self._texts), dtype=object))
        if not all(isinstance(text, str) for text in self._texts):
            raise TypeError("a name is not text")
        numbers = [_device_number(thread, index) for index, (_, thread) in enumerate(self._threads)]
        start_us = rows["start"].to_numpy() - began_us
        columns = {
            "kind": rows["kind"].to_numpy(np.int8),
            "name": pd.Categorical.from_codes(rows["name"].to_numpy(np.int32), dtype=texts),
            "thread": np.array(numbers)[rows["thread"].to_numpy(int)],
            "start": start_us / 1e6,
            "end": (start_us + rows["duration"].to_numpy()) / 1e6,
            "correlation": rows["correlation"].fillna(-1).to_numpy(np.int64),
            "detail": pd.Categorical.from_codes(rows["detail"].to_numpy(np.int32), dtype=texts),
        }
        return pd.DataFrame(columns)

    def _name_process(self, event: dict[str, Any]) -> None:
        named = _RANK_IN_NAME.match(str((event.get("args") or {}).get("name")))
        if named:
            self._rank_of_process[event.get("pid")] = int(named[1])


def rank_in_name(path: Path) -> int | None:
    """Return the rank that a file's name, or else its folder's, gives."""
    named = _RANK_IN_NAME.search(path.name) or _RANK_IN_NAME.fullmatch(path.parent.name)
    return int(named[1]) if named else None


def _device_number(thread: Any, otherwise: int) -> int:
    return thread[1] if isinstance(thread, tuple) and isinstance(thread[1], int) else otherwise


def _whole_number(value: Any) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None
