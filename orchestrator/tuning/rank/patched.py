"""Has Python read patched copies in place of the user's files, which stay as they are."""

import io
import linecache
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from orchestrator.entry_points import MODULE_CODE, Layer
from orchestrator.patching import around
from orchestrator.spec.tuning import digest
from orchestrator.trial.frames import is_users


def install(sources: dict[str, bytes]) -> None:
    """Make Python run patched source in place of the user's files. `sources` is keyed by the original's digest."""

    def patched_source(path: str) -> bytes | None:
        if not is_users(path) or not Path(path).is_file():
            return None
        source = sources.get(digest(Path(path).read_bytes()))
        if source:  # for tracebacks and TorchScript
            linecache.cache[path] = (len(source), None, decode_source(source).splitlines(keepends=True), path)
        return source

    def open_script(original: Any, path: str) -> Any:
        source = patched_source(path)
        return io.BytesIO(source) if source else original(path)

    def module_code(proceed: Any, loader: Any, name: str) -> Any:
        source = patched_source(loader.path)
        return loader.source_to_code(source, loader.path) if source else proceed(loader, name)

    if sources:
        around(io, "open_code", open_script)
        MODULE_CODE.intercept(Layer.TUNING, module_code)
