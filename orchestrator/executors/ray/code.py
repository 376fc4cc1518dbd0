"""Brings the user's folder to nodes that do not share a file system with the driver's."""

import io
import os
import socket
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.executors.ray.jobs.working_files import is_clutter

MAX_BYTES = 512 * 2**20
MAX_FILES = 50_000


@dataclass(frozen=True)
class Code:
    folder: Path
    """The sweep's folder on the driver's node: the working folder of trials."""
    home_node_id: str
    needed: bool
    """False for a built-in on synthetic data."""
    archive: bytes | None = None
    """The files under their absolute paths, so that `../job.py` stays true. None if they are too many to send."""

    def folder_on(self, node_id: str, scratch: Path) -> Path:
        if node_id == self.home_node_id:
            return self.folder
        if not self.needed:
            return scratch
        if self.archive is None:
            if self.folder.is_dir():
                return self.folder
            raise InputError(
                f"{self.folder} holds more than {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files, too much to send, and "
                f"{socket.gethostname()} has no such folder. Keep large data outside it, at one path on every node."
            )
        with tarfile.open(fileobj=io.BytesIO(self.archive)) as archive:
            archive.extractall(scratch / "code", filter="data")
        copy = scratch / "code" / self.folder.relative_to(self.folder.anchor)
        copy.mkdir(parents=True, exist_ok=True)
        return copy


def pack(roots: Sequence[Path]) -> bytes | None:
    files: dict[Path, None] = {}
    total = 0
    for file in (file for root in roots for file in _files(root) if file not in files):
        files[file] = None
        total += file.stat().st_size
        if total > MAX_BYTES or len(files) > MAX_FILES:
            return None
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
        for file in files:
            archive.add(file, str(file.relative_to(file.anchor)))
    return packed.getvalue()


def _files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if not (name.startswith(".") or is_clutter(Path(folder, name)))]
        yield from (path for name in names if (path := Path(folder, name)).is_file())
