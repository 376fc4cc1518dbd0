"""Several files or folders, one for each run, as one table."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import sources
from orchestrator.importing.choices import COUNT_IN_TEXT
from orchestrator.importing.roles import recognise
from orchestrator.importing.units import WORKER
from orchestrator.spreadsheet import Sheet

MOST_FILES = 5000
_NAME = "benchmark"
_TIMINGS = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".log", ".out", ".md", ".xlsx", ".parquet")
_TRAINERS = ("train_results.json", "all_results.json", "trainer_state.json")
_IN_NAME = re.compile(
    rf"(?i)(?<![a-z\d])(\d+) ?[_x-]?(?:{WORKER})(?![a-z])|(?<![a-z])(?:n?_?(?:{WORKER})|np|ws|world_?size)[_=-]?(\d+)"
)


def joined(paths: Sequence[Path], name: str) -> Sheet:
    """A run whose own content does not say how many workers it had must say so in its path."""
    frames, notes, places, prose = [], [], [], False
    files = [(file, path) for path in paths for file in _files(path.expanduser())]
    if len(files) > MOST_FILES:
        raise InputError(f"{name}: over {MOST_FILES:,} files. Name those that hold timings.")
    for file, given in files:
        try:
            sheet = _run(file)
            if (
                not any(recognise(title)[0] == "measure" or COUNT_IN_TEXT.search(title) for title in sheet.header)
                and given.is_dir()
            ):
                raise InputError(f"{file}: no time or rate.")
        except InputError as error:
            if not given.is_dir():
                raise
            notes.append(f"Passed over {error}")
            continue
        frame = pd.DataFrame(sheet.rows, columns=sheet.header).loc[:, lambda table: ~table.columns.duplicated()]
        counted = [title for title in frame if recognise(title)[0] in ("workers", "nodes")]
        if not counted:
            frame["gpus"] = _count_in(file, given)
        elif recognise(counted[0])[0] == "workers" and len(counted) == 1:
            frame = frame.rename(columns={counted[0]: "gpus"})
        frames.append(frame.assign(**_other_words(file, given)) if not counted else frame)
        places += [f"{file}:{line}" for line in sheet.lines]
        notes += sheet.notes
        prose |= sheet.prose
    if not frames:
        raise InputError(f"{name}: holds no trials.parquet, and no file of timings. {' '.join(notes[:1])}".strip())
    table = pd.concat(frames).fillna("")
    if _NAME in table and not (table[_NAME].nunique() > 1 < table.groupby(_NAME)["gpus"].nunique().max()):
        del table[_NAME]  # Such names tell runs apart, and not jobs.
    rows = table.to_numpy().tolist()
    return Sheet(
        name,
        list(table),
        rows,
        list(range(1, len(rows) + 1)),
        notes=tuple(dict.fromkeys(notes)),
        line_noun="row",
        places=places,
        prose=prose,
    )


def _files(path: Path) -> Iterator[Path]:
    """A Trainer's folder is one run, whatever checkpoints and events it holds besides."""
    if not path.is_dir():
        yield path
    elif trainer := next((path / name for name in _TRAINERS if (path / name).is_file()), None):
        yield trainer
    else:
        for each in sorted(path.iterdir()):
            wanted = (
                each.suffix.lower() in _TIMINGS or "tfevents" in each.name or (each.is_dir() and not each.is_symlink())
            )
            if wanted and not each.name.startswith((".", "README")):
                yield from _files(each)


def _run(file: Path) -> Sheet:
    table = _events(file) if "tfevents" in file.name else sources.open_table(file, one_run=True)
    if file.name in _TRAINERS and isinstance(table, pd.DataFrame):
        table = table.filter(["train_samples_per_second"]).dropna()
        card = file.with_name("README.md")  # The Trainer's model card names its devices only if there were several.
        if card.is_file() and "- train_batch_size:" in (text := card.read_text(errors="replace")):
            table["gpus"] = int(found[1]) if (found := re.search(r"- num_devices: (\d+)", text)) else 1
    return sources.as_sheet(table, str(file))


def _events(file: Path) -> pd.DataFrame:
    """The scalars that are times or rates. With none, the time between steps."""
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError(f"{file}: reading TensorBoard's events needs it: pip install tensorboard") from None
    rows: dict[int, dict[str, float]] = {}
    for event in EventFileLoader(str(file)).Load():
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name in ("scalars", "") and not value.tensor.tensor_shape.dim:
                row = rows.setdefault(event.step, {"step": event.step, "": event.wall_time})
                if recognise(tag := re.sub(r"/(?!s\b|sec|it\b|step\b|gpu)", " ", value.tag))[0] == "measure":
                    row[tag] = float(make_ndarray(value.tensor))
    table = pd.DataFrame([*rows.values()] or None, columns=None if rows else ["step", ""])
    if len(table.columns) == 2:
        table = table.assign(**{"step time (s)": table[""].diff() / table["step"].diff()})
    table = table.drop(columns="")
    return table.dropna(how="all", subset=table.columns[1:])


def _path_of(file: Path, given: Path) -> str:
    return str(file.relative_to(given.expanduser().parent) if given.is_dir() else Path(*file.parts[-3:]))


def _count_in(file: Path, given: Path) -> str:
    if found := _IN_NAME.findall(_path_of(file, given)):
        return "".join(found[-1])
    raise InputError(
        f"{file}: nothing says how many GPUs this run had. Put that in its name or its folder's, as in 8gpu."
    )


def _other_words(file: Path, given: Path) -> dict[str, str]:
    """`resnet_8gpu.log` and `vgg_8gpu.log` are two jobs, and `8gpu_run1.log` and `8gpu_run2.log` are one."""
    part = next(part for part in reversed(Path(_path_of(file, given)).parts) if _IN_NAME.search(part))
    rest = re.sub(r"(?i)(run|rep|seed|trial)[_-]?\d+|\.[a-z]+$", " ", _IN_NAME.sub(" ", part))
    return {_NAME: " ".join(re.findall(r"[^\W_]+", rest))}
