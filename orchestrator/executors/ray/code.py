"""Brings the user's folder to nodes that do not share a file system with the driver's."""

import io
import math
import socket
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.executors.ray.files import Walker, archive

MAX_BYTES = 512 * 2**20
MAX_FILES = 50_000


@dataclass(frozen=True)
class Code:
    """The user's folder, in a form that any node can be given."""

    folder: Path
    """The sweep's folder on the driver's node: the working folder of trials."""
    home_node_id: str
    needed: bool
    """False for a built-in on synthetic data."""
    archive: bytes | None = None
    """The files under their absolute paths, so that `../job.py` stays true. None if they are too many to send."""

    def folder_on(self, node_id: str, scratch: Path) -> Path:
        """Return the trials' working folder on this node, unpacking a copy into `scratch` if it needs one."""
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
        with zipfile.ZipFile(io.BytesIO(self.archive)) as packed:
            for entry in packed.infolist():
                extracted = Path(packed.extract(entry, scratch / "code"))
                extracted.chmod(entry.external_attr >> 16)  # `extract` drops the permissions.
        copy = scratch / "code" / self.folder.relative_to(self.folder.anchor)
        copy.mkdir(parents=True, exist_ok=True)
        return copy


def pack(roots: Sequence[Path]) -> bytes | None:
    """Zip these files and folders, apart from hidden folders. Return None if they are too much to send."""
    files: dict[str, Path] = {}
    total_bytes = 0
    for root in roots:
        if not root.exists():
            continue
        for file in Walker(root, [".*/"]).walk_all(root):
            name = str(file.relative_to(file.anchor))
            if name in files:
                continue
            files[name] = file
            total_bytes += file.stat().st_size
            if total_bytes > MAX_BYTES or len(files) > MAX_FILES:
                return None
    return archive(files, math.inf)
