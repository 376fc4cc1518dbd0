"""Joins several files or folders, one for each run, into one table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from orchestrator.decoding import decode
from orchestrator.errors import InputError
from orchestrator.importing import sources
from orchestrator.importing.naming import LABEL, count_in_path, label_of
from orchestrator.importing.roles import is_side_figure, recognise
from orchestrator.importing.sources import OpenedTable
from orchestrator.importing.units import COUNT_IN_TEXT
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet
from orchestrator.traces.files import is_trace

MOST_FILES = 5000
_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".log", ".out", ".md", ".xlsx", ".parquet")
_TRAINER_FILES = ("train_results.json", "all_results.json", "trainer_state.json")  # Hugging Face's, the best first.
_EPOCH_PREFIX = "epoch_"
"""Keras begins a scalar's name so if it is written once an epoch, and gives it the epoch's number for a step."""


class _RunFile(NamedTuple):
    path: Path
    given: Path
    """The path that the user gave: the file itself, or a folder above it."""

    @property
    def telling(self) -> Path:
        """The end of the path, which may describe the run: from the given folder on, or the last three names."""
        if self.given.is_dir():
            return self.path.relative_to(self.given.expanduser().parent)
        return Path(*self.path.parts[-3:])


def joined(paths: Sequence[Path], place: str) -> OpenedTable:
    """Read the runs in these files and folders as one table. A file with no column of workers needs them in its path.

    A file that cannot be read is an error if the user named it, and is passed over if it was found in a folder.
    """
    sheets = []
    frames = []
    notes: list[Note] = []
    for file in _run_files(paths, place):
        try:
            sheet, file_notes = _open_run(file)
        except InputError as error:
            if not file.given.is_dir():
                raise
            notes.append(Note("timings.passed_over", error=str(error)))
            continue
        sheets.append(sheet)
        frames.append(_with_workers(sheet, file))
        notes += file_notes
    if not frames:
        example = f" Passed over {notes[0]['error']}" if notes else ""
        raise InputError(f"{place}: holds no trials.parquet, and no file of timings.{example}")

    table = pd.concat(frames).fillna("")
    places = [f"{sheet.name}:{line}" for sheet in sheets for line in sheet.lines]
    whole = replace(sources.as_sheet(table, place), places=places, prose=any(sheet.prose for sheet in sheets))
    return OpenedTable(whole, place, tuple(dict.fromkeys(notes)))


def _run_files(paths: Sequence[Path], place: str) -> list[_RunFile]:
    files = []
    for given in paths:
        files += [_RunFile(path, given) for path in _files_under(given.expanduser())]
    if len(files) > MOST_FILES:
        raise InputError(f"{place}: over {MOST_FILES:,} files. Name those that hold timings.")
    return files


def _files_under(path: Path) -> Iterator[Path]:
    """Yield the files that may hold timings. A Trainer's folder gives one, whatever checkpoints it holds besides."""
    if not path.is_dir():
        yield path
        return
    for name in _TRAINER_FILES:
        if (path / name).is_file():
            yield path / name
            return
    for entry in sorted(path.iterdir()):
        if entry.name.startswith((".", "README")):
            continue
        if entry.name == "validation" and (path / "train").is_dir():  # Keras writes each epoch's events to both.
            continue
        is_folder = entry.is_dir() and not entry.is_symlink()
        if is_folder or entry.suffix.lower() in _SUFFIXES or _holds_events(entry):
            yield from _files_under(entry)


def _holds_events(path: Path) -> bool:
    return "tfevents" in path.name


def _open_run(file: _RunFile) -> tuple[Sheet, tuple[Note, ...]]:
    """Return one run's table, and what was left out in opening it."""
    if file.path.suffix == ".json" and is_trace(file.path):
        raise InputError(f"{file.path}: a profiler's trace. To read it, name the file itself.")
    if _holds_events(file.path):
        table, place, notes = OpenedTable(_read_events(file.path), str(file.path))
    else:
        table, place, notes = sources.open_table(file.path, one_run=True)
    if file.path.name in _TRAINER_FILES and isinstance(table, pd.DataFrame):
        table = _trainer_timings(table, file)

    sheet = sources.as_sheet(table, place)
    has_timings = any(recognise(title).role == "measure" or COUNT_IN_TEXT.search(title) for title in sheet.header)
    if not (has_timings or sheet.prose) and file.given.is_dir():
        raise InputError(f"{file.path}: no time or rate.")
    return sheet, notes


def _trainer_timings(results: pd.DataFrame, file: _RunFile) -> pd.DataFrame:
    """Return a Hugging Face Trainer's throughput, with its count of devices if it wrote a model card."""
    timings = results.filter(["train_samples_per_second"]).dropna()
    model_card = file.path.with_name("README.md")
    card = decode(model_card.read_bytes()) if model_card.is_file() else None
    if not card or "- train_batch_size:" not in card:
        return timings
    # The card counts processes, and only if there were several. Under DataParallel one process has all the GPUs.
    processes = re.search(r"- num_devices: (\d+)", card)
    return timings.assign(gpus=int(processes[1] if processes else count_in_path(file.telling) or 1))


def _read_events(path: Path) -> pd.DataFrame:
    """Return TensorBoard's times and rates of training, by step. If there is none, time the steps or the epochs."""
    scalars = pd.DataFrame(_scalars(path), columns=["name", "step", "wall_time", "value"])
    names = [name for name in scalars["name"].unique() if not is_side_figure(name)]
    measures = [name for name in names if recognise(name).role == "measure"]
    if measures:
        timings = scalars[scalars["name"].isin(measures)]
        return timings.pivot_table("value", "step", "name", aggfunc="last", sort=False).reset_index()

    step_names = [name for name in names if not name.startswith(_EPOCH_PREFIX)]
    ended = scalars[scalars["name"].isin(step_names or names)].groupby("step")["wall_time"].min()
    if not step_names:
        return ended.diff().dropna().rename_axis("epoch").reset_index(name="epoch time (s)")
    # Training goes on after the last scalar of a step, which may be that of an evaluation.
    by_step = scalars[scalars["step"].isin(ended.index) & ~scalars["name"].str.startswith(_EPOCH_PREFIX)]
    resumed = by_step.groupby("step")["wall_time"].max()
    step_s = (ended - resumed.shift()) / ended.index.to_series().diff()
    return step_s.dropna().reset_index(name="step time (s)")


def _scalars(path: Path) -> Iterator[tuple[str, int, float, float]]:
    """Yield the name, step, wall time and value of each scalar in a file of TensorBoard's events."""
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError(f"{path}: reading TensorBoard's events needs it: pip install tensorboard") from None
    for event in EventFileLoader(str(path)).Load():
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name not in ("scalars", "") or value.tensor.tensor_shape.dim:
                continue
            # A slash parts a tag's folders, as in `train/speed`, unless it is that of a unit, as in `img/s`.
            name = re.sub(r"/(?!s\b|sec|it\b|step\b|gpu)", " ", value.tag)
            number = make_ndarray(value.tensor).item()
            if isinstance(number, int | float):
                yield name, event.step, event.wall_time, number


def _with_workers(sheet: Sheet, file: _RunFile) -> pd.DataFrame:
    """Return one run's rows with the words of its path in their label, and its count too if they give none."""
    frame = pd.DataFrame(sheet.rows, columns=sheet.header)
    frame = frame.loc[:, ~frame.columns.duplicated() & frame.ne("").any().to_numpy()]
    path = file.telling
    named = path.parent if path.name in _TRAINER_FILES or _holds_events(path) else path.with_suffix("")
    frame[LABEL] = label_of(str(named)) + " " + frame.get(LABEL, "")
    counts = [title for title in frame if recognise(title).role in ("workers", "nodes")]
    if not counts and not count_in_path(path):
        raise InputError(
            f"{file.path}: nothing says how many GPUs this run had. Put that in its name or its folder's, as in 8gpu."
        )
    if not counts:
        return frame.assign(gpus=count_in_path(path))
    if len(counts) == 1 and recognise(counts[0]).role == "workers":
        return frame.rename(columns={counts[0]: "gpus"})
    return frame
