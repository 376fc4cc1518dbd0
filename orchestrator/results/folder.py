"""A folder of files on this machine or behind a URI, in which a reader never sees half a file."""

import os
from pathlib import Path, PurePosixPath

from pyarrow import ArrowInvalid, fs

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.secrets import redact


class Folder:
    """Reads and writes files by name, in a local folder or under any URI that pyarrow opens."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        if "://" in self.location:
            try:
                self._fs, self._root = fs.FileSystem.from_uri(self.location.rstrip("/"))
            except (ArrowInvalid, OSError) as error:
                raise InputError(redact(f"{self.location}: cannot be opened: {error}")) from None
        else:
            self._fs, self._root = fs.LocalFileSystem(), str(Path(location).expanduser().absolute())

    @property
    def local_path(self) -> Path | None:
        return Path(self._root) if isinstance(self._fs, fs.LocalFileSystem) else None

    def __str__(self) -> str:
        """Return the location without any key that its URI holds, so that it can be shown and stored."""
        return redact(self.location) if "://" in self.location else self.location

    def exists(self, name: str) -> bool:
        try:
            return bool(self._fs.get_file_info(f"{self._root}/{name}").type != fs.FileType.NotFound)
        except OSError as error:
            raise InputError(f"{self}: cannot be read: {error}") from None

    def names(self, subfolder: str = "") -> list[str]:
        """List the files and folders directly in `subfolder`, without the hidden ones."""
        selector = fs.FileSelector(f"{self._root}/{subfolder}".rstrip("/"), allow_not_found=True)
        try:
            entries = self._fs.get_file_info(selector)
        except OSError as error:
            raise InputError(f"{self}: cannot be read as a folder: {error}") from None
        return sorted(info.base_name for info in entries if not info.base_name.startswith("."))

    def read(self, name: str) -> bytes:
        with self._fs.open_input_stream(f"{self._root}/{name}", compression=None) as stream:
            return bytes(stream.read())

    def write(self, name: str, data: bytes) -> None:
        try:
            if self.local_path:
                _replace(self.local_path / name, data)
            else:  # An object store shows a file only once it is whole.
                with self._fs.open_output_stream(str(PurePosixPath(self._root, name)), compression=None) as stream:
                    stream.write(data)
        except OSError as error:
            raise OrchestratorError(f"{self}: cannot write {name}: {error.strerror or error}") from None

    def delete(self, name: str) -> None:
        self._fs.delete_file(f"{self._root}/{name}")


def _replace(path: Path, data: bytes) -> None:
    """Write a hidden file beside `path` and rename it, so that a reader sees the old contents or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")  # pandas passes over hidden files in a folder of parts
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
