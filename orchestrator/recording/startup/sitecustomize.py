"""Runs as each Python of a recorded job starts, and starts the recorder in those that import a framework.

Until then it imports nothing of ours, so other programs pay nothing. Any Python may run this file, so it keeps to old
syntax.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
import time

TYPE_CHECKING = False  # typing takes longer to import than all else here.
if TYPE_CHECKING:
    from typing import Any

FRAMEWORKS = ("torch", "tensorflow", "keras")
STARTED_AT = time.time()


class Finder:
    """Finds a framework as the other finders do, and arranges to be told once it has been imported."""

    def __init__(self, order: str) -> None:
        self._order = order
        self._seeking: set[str] = set()
        self._failed = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in FRAMEWORKS or name in self._seeking or name in sys.modules:
            return None
        self._seeking.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._seeking.discard(name)
        if spec and spec.origin and hasattr(spec.loader, "exec_module"):
            spec.loader = Loader(spec.loader, self._imported)
        return spec

    def _imported(self, name: str) -> None:
        if self._failed:
            return
        try:
            import json

            order = json.loads(self._order)
            borrow(order["modules"])
            recorder = importlib.import_module("orchestrator.recording.rank")
            recorder.framework_imported(name, order, STARTED_AT)
        except Exception as error:
            self._failed = True
            if sys.stderr:
                print(f"orchestrator: this process is not recorded, and goes on: {error}", file=sys.stderr)


class Loader:
    """Stands in for a module's loader until the module runs, and calls `imported` when it has."""

    def __init__(self, loader: Any, imported: Any) -> None:
        self._loader = loader
        self._imported = imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_loader"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._imported(name)


def borrow(modules: dict[str, str]) -> None:
    """Import from these files each module that this Python lacks. The rest of their environment stays out of sight."""
    if sys.version_info < (3, 11):  # noqa: UP036 (the job's Python need not be ours)
        raise ImportError("recording needs Python 3.11 or later")
    for name, file in modules.items():
        found = importlib.util.find_spec(name)
        if found is None or (found.origin is None and name not in sys.modules):  # A mere folder has no origin.
            spec: Any = importlib.util.spec_from_file_location(name, file)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        elif name == "orchestrator" and not is_ours(found):
            raise ImportError("the job has a module of its own that is called orchestrator")


def is_ours(spec: Any) -> bool:
    folders = spec.submodule_search_locations or ()
    return any(os.path.isfile(f"{folder}/recording/format.py") for folder in folders)  # noqa: PTH113 (no pathlib yet)


def run_hidden_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have run but for this one, and give it its place."""
    here = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != here]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader and not str(spec.origin).endswith("/recording/startup/sitecustomize.py"):
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if __name__ == "sitecustomize":
    if "ORCHESTRATOR_RECORD" in os.environ:
        sys.meta_path.insert(0, Finder(os.environ["ORCHESTRATOR_RECORD"]))
    run_hidden_sitecustomize()
