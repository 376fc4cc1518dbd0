"""Which of the user's files go to the cluster.

Ray leaves out whatever git ignores, which is where data usually lives. Here an ignored file goes if the job names it,
and the user hears of those that stay.
"""

import ast
import contextlib
import io
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from orchestrator.decoding import decode
from orchestrator.errors import InputError

MAX_BYTES = 95 * 2**20  # The Jobs address takes 100 MiB.

_CLUTTER = {".git", ".hg", ".venv", "venv", "__pycache__", "node_modules", ".ipynb_checkpoints", ".DS_Store", ".tox"}
_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".cfg", ".ini")

Rules = list[tuple[Path, GitIgnoreSpec]]
"""The `.gitignore` of each folder from the root down, with that folder."""


@dataclass(frozen=True)
class Selection:
    """The files to upload, and those that the user must be told are not uploaded."""

    files: tuple[Path, ...]
    left_out: tuple[Path, ...]
    """What git ignores and the job does not name."""
    too_large: tuple[Path, ...]
    """What git ignores and the job's source seems to name, but does not fit."""


def select(root: Path, needed: Sequence[Path], excludes: Sequence[str] = (), *, whole: bool = True) -> Selection:
    """Choose the files to upload: all that is `needed`, and with `whole` the rest of `root`.

    Of that rest, `excludes` and `.rayignore` leave files out. So does git, unless a chosen file mentions their name.
    """
    walker = Walker(root, [*_lines(root / ".rayignore"), *excludes])
    files = dict.fromkeys(walker.walk(root, []) if whole else ())
    for path in needed:
        files |= dict.fromkeys(walker.walk_all(path))
    room = MAX_BYTES - _size(files)
    if room < 0:
        raise _too_large(root, files)

    ignored = [path for path in walker.ignored if path not in needed]
    too_large = []
    names = _names_in(files) if ignored else set()
    # An ignored file that is taken may name others, so this repeats until none is named.
    while True:
        named = [path for path in ignored if path.name in names]
        if not named:
            break
        for path in named:
            ignored.remove(path)
            more = [file for file in walker.walk_all(path) if file not in files]
            if _size(more) > room:
                too_large.append(path)
                continue
            room -= _size(more)
            files |= dict.fromkeys(more)
            names |= _names_in(more)
    return Selection(tuple(files), tuple(ignored), tuple(too_large))


def archive(files: Mapping[str, Path | bytes], limit: float = MAX_BYTES * 1.05) -> bytes:
    """Return a zip of `files`, which maps names to paths or contents. Raise InputError if it is over `limit` bytes.

    The same files give the same bytes, so the cluster is not sent what it has.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as packed:
        for name, source in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            try:
                data = source if isinstance(source, bytes) else source.read_bytes()
            except OSError as error:
                raise unreadable(error) from None
            executable = isinstance(source, Path) and os.access(source, os.X_OK)
            mode = 0o755 if executable else 0o644
            entry.external_attr = mode << 16
            packed.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)
    if buffer.tell() > limit:
        largest = max(packed.infolist(), key=lambda entry: entry.compress_size).filename
        raise InputError(f"The upload is over Ray's limit of 100 MiB. Its largest file is {largest}.")
    return buffer.getvalue()


def unreadable(error: OSError) -> InputError:
    return InputError(f"{error.filename}: cannot be read, to upload it: {error.strerror}. List it in .rayignore.")


class Walker:
    """Lists the files under `root` that may be uploaded, and notes in `ignored` what git ignores."""

    def __init__(self, root: Path, excludes: Sequence[str]) -> None:
        self.root = root
        self.ignored: list[Path] = []
        self._excludes = GitIgnoreSpec.from_lines(excludes)

    def walk_all(self, path: Path) -> Iterator[Path]:
        """Yield this file, or the files in this folder, whether or not git ignores them."""
        return self.walk(path, None) if path.is_dir() else iter([path])

    def walk(self, folder: Path, rules: Rules | None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        """Yield the files under a folder that are not excluded, clutter, or ignored by the `.gitignore` `rules`.

        With `rules` of None, `.gitignore` files are not read. `above` holds the enclosing folders, to stop at cycles.
        """
        if folder.resolve() in above:  # A link back to where it stands.
            return
        if rules is not None:
            rules = [*rules, (folder, GitIgnoreSpec.from_lines(_lines(folder / ".gitignore")))]
        for path in sorted(folder.iterdir()):
            slash = "/" if path.is_dir() else ""
            # This is True for a match, False for a `!pattern`, and None where no pattern applies.
            excluded = self._excludes.check_file(path.relative_to(self.root).as_posix() + slash).include
            if excluded or _is_clutter(path):
                continue
            # A `!pattern` in .rayignore overrules git.
            if rules and excluded is None and _git_ignores(path, slash, rules):
                self.ignored.append(path)
            elif slash:
                inner_rules = rules if excluded is None else None
                yield from self.walk(path, inner_rules, (*above, folder.resolve()))
            elif path.is_file():
                yield path


def _git_ignores(path: Path, slash: str, rules: Rules) -> bool:
    """Return whether git ignores the path. The nearest `.gitignore` with a matching pattern decides."""
    for folder, spec in reversed(rules):
        ignored = spec.check_file(path.relative_to(folder).as_posix() + slash).include
        if ignored is not None:
            return ignored
    return False


def _is_clutter(path: Path) -> bool:
    """Return whether the path is a tool's folder, a Python environment, or the results of an earlier sweep."""
    marks = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "trials.parquet", ".submitted")
    return path.name in _CLUTTER or (path.is_dir() and any(os.path.lexists(path / mark) for mark in marks))


def _names_in(files: Iterable[Path]) -> set[str]:
    """Collect every word that could name a file, from Python's strings and imports and from files of settings."""
    words: set[str] = set()
    for file in files:
        if file.suffix not in (".py", *_SETTINGS) or file.stat().st_size > 1_000_000:
            continue
        texts = [decode(file.read_bytes()) or ""]
        if file.suffix == ".py":
            with contextlib.suppress(SyntaxError, ValueError):
                texts = list(_strings_and_imports(ast.parse(texts[0])))
        for text in texts:
            words.update(re.findall(r"[\w.+-]+", text))
            words.update(text.split("/"))  # These may hold spaces.
    return words


def _strings_and_imports(tree: ast.Module) -> Iterator[str]:
    """Yield the code's strings, apart from docstrings, and the file names that its imports could stand for."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom) and node.module:
                modules.append(node.module)
            for module in modules:
                parts = module.split(".")
                yield parts[0]  # It may be a folder.
                yield from (f"{part}.py" for part in parts)


def _size(files: Iterable[Path]) -> int:
    sizes = [file.stat().st_size for file in files]
    return sum(sizes) + 200 * len(sizes)  # Each has a header in the archive.


def _too_large(root: Path, files: Iterable[Path]) -> InputError:
    sizes: Counter[str] = Counter()
    for file in files:
        top = file.relative_to(root).parts[0]
        sizes[top] += _size([file])
    largest = ", ".join(f"{name} ({size / 2**20:.0f} MiB)" for name, size in sizes.most_common(3))
    return InputError(
        f"{root} is too large to upload: Ray takes under 100 MiB. The largest parts are {largest}. List what the job "
        "can do without in .rayignore, and put large data on the nodes, under an absolute path."
    )


def _lines(path: Path) -> list[str]:
    return (decode(path.read_bytes()) or "").splitlines() if path.is_file() else []
