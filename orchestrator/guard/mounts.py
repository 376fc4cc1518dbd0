"""The table of mounts. Reading it touches no file system, so a dead one cannot hang it."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "tmpfs")
"""The file systems that can hold an overlay's writes."""
BEAR_AN_OVERLAY = (*LOCAL, "overlay", "zfs")
"""The file systems that are safe under an overlay. On others, such as GPFS and BeeGFS, one has crashed nodes."""


@dataclass(frozen=True)
class Mount:
    point: Path
    type: str
    read_only: bool


def table() -> dict[Path, Mount]:
    """Return the topmost mount at each mount point."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        mount_fields, _, file_system_fields = line.partition(b" - ")
        point, options = mount_fields.split(b" ")[4:6]
        unescaped = re.sub(rb"\\(\d{3})", lambda escape: bytes([int(escape[1], 8)]), point)  # A space is \040.
        path = Path(os.fsdecode(unescaped))
        file_system = os.fsdecode(file_system_fields.split(b" ")[0])
        mounts[path] = Mount(path, file_system, read_only=b"ro" in options.split(b","))
    return mounts


def nearest(path: Path, folders: Iterable[Path]) -> Path | None:
    """Return the innermost of the folders that is this path or holds it, if any does."""
    known = set(folders)
    return next((folder for folder in (path, *path.parents) if folder in known), None)


def type_at(path: Path, mounts: dict[Path, Mount]) -> str:
    """Return the type of the file system that holds a path, which must have no links in it."""
    point = nearest(path, mounts)
    return mounts[point].type if point else ""
