"""Which of the user's files go to the cluster.

Ray leaves out whatever git ignores, which is where data usually lives. Here an ignored file goes if the job names it,
and the user hears of those that stay.
"""

import ast
import io
import os
import re
import zipfile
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


@dataclass(frozen=True)
class Selection:
    files: tuple[Path, ...]
    left_out: tuple[Path, ...]
    """What git ignores and the job does not name."""
    too_large: tuple[Path, ...]
    """What git ignores and the job's source seems to name, but does not fit."""


def select(root: Path, needed: Sequence[Path], excludes: Sequence[str] = (), *, whole: bool = True) -> Selection:
    """`needed` is what the sweep names; `whole` adds the rest of `root`, less `excludes` and `.rayignore`."""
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
    while named := [path for path in ignored if path.name in names]:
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
    """The same bytes for the same files, so that the cluster is not sent what it has."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as packed:
        for name, source in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            try:
                data = source if isinstance(source, bytes) else source.read_bytes()
            except OSError as error:
                raise unreadable(error) from None
            entry.external_attr = (0o755 if isinstance(source, Path) and os.access(source, os.X_OK) else 0o644) << 16
            packed.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)
    if buffer.tell() > limit:
        largest = max(packed.infolist(), key=lambda entry: entry.compress_size).filename
        raise InputError(f"The upload is over Ray's limit of 100 MiB. Its largest file is {largest}.")
    return buffer.getvalue()


def unreadable(error: OSError) -> InputError:
    return InputError(f"{error.filename}: cannot be read, to upload it: {error.strerror}. List it in .rayignore.")


class Walker:
    def __init__(self, root: Path, excludes: Sequence[str]) -> None:
        self.root = root
        self.ignored: list[Path] = []
        self._excludes = GitIgnoreSpec.from_lines(excludes)

    def walk_all(self, path: Path) -> Iterator[Path]:
        return self.walk(path, None) if path.is_dir() else iter([path])

    def walk(self, folder: Path, rules: Rules | None, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        """With no `rules`, git is not asked."""
        if folder.resolve() in above:  # A link back to where it stands.
            return
        if rules is not None:
            rules = [*rules, (folder, GitIgnoreSpec.from_lines(_lines(folder / ".gitignore")))]
        for path in sorted(folder.iterdir()):
            slash = "/" if path.is_dir() else ""
            excluded = self._excludes.check_file(path.relative_to(self.root).as_posix() + slash).include
            if excluded or _is_clutter(path):
                continue
            # A `!pattern` in .rayignore overrules git.
            if rules and excluded is None and _git_ignores(path, slash, rules):
                self.ignored.append(path)
            elif slash:
                yield from self.walk(path, rules if excluded is None else None, (*above, folder.resolve()))
            elif path.is_file():
                yield path


def _git_ignores(path: Path, slash: str, rules: Rules) -> bool:
    verdicts = (spec.check_file(path.relative_to(folder).as_posix() + slash).include for folder, spec in rules[::-1])
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _is_clutter(path: Path) -> bool:
    """Tools' folders, Python environments, and the results of earlier sweeps."""
    marks = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "trials.parquet", ".submitted")
    return path.name in _CLUTTER or (path.is_dir() and any(os.path.lexists(path / mark) for mark in marks))


def _names_in(files: Iterable[Path]) -> set[str]:
    """Every word that could name a file: in Python's strings and imports, and in files of settings."""
    texts = []
    for file in files:
        if file.suffix not in (".py", *_SETTINGS) or file.stat().st_size > 1_000_000:
            continue
        text = decode(file.read_bytes()) or ""
        try:
            texts += list(_strings_and_imports(ast.parse(text))) if file.suffix == ".py" else [text]
        except (SyntaxError, ValueError):
            texts.append(text)
    return {word for text in texts for word in (*re.findall(r"[\w.+-]+", text), *text.split("/"))}


def _strings_and_imports(tree: ast.Module) -> Iterator[str]:
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for name in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                yield " ".join(f"{part}.py" for part in name.split(".")) + " " + name.partition(".")[0]


def _size(files: Iterable[Path]) -> int:
    sizes = [file.stat().st_size for file in files]
    return sum(sizes) + 200 * len(sizes)  # Each has a header in the archive.


def _too_large(root: Path, files: Iterable[Path]) -> InputError:
    sizes: dict[str, int] = {}
    for file in files:
        top = file.relative_to(root).parts[0]
        sizes[top] = sizes.get(top, 0) + _size([file])
    largest = ", ".join(
        f"{name} ({sizes[name] / 2**20:.0f} MiB)" for name in sorted(sizes, key=lambda n: -sizes[n])[:3]
    )
    return InputError(
        f"{root} is too large to upload: Ray takes under 100 MiB. The largest parts are {largest}. List what the job "
        "can do without in .rayignore, and put large data on the nodes, under an absolute path."
    )


def _lines(path: Path) -> list[str]:
    return (decode(path.read_bytes()) or "").splitlines() if path.is_file() else []
