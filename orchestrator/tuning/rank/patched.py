"""Has Python read patched copies in place of the user's files, which stay as they are."""

import io
import linecache
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from orchestrator.patching import around
from orchestrator.spec.tuning import digest
from orchestrator.trial.frames import is_users


def install(sources: dict[str, bytes]) -> None:
    def copy_of(path: str) -> bytes | None:
        source = sources.get(digest(Path(path).read_bytes())) if is_users(path) and Path(path).is_file() else None
        if source:  # for tracebacks and TorchScript
            linecache.cache[path] = (len(source), None, decode_source(source).splitlines(keepends=True), path)
        return source

    def script(original: Any, path: str) -> Any:
        return io.BytesIO(source) if (source := copy_of(path)) else original(path)

    def module(original: Any, loader: Any, name: str) -> Any:
        return (
            loader.source_to_code(source, loader.path) if (source := copy_of(loader.path)) else original(loader, name)
        )

    if sources:
        around(io, "open_code", script)
        around(SourceFileLoader, "get_code", module)
