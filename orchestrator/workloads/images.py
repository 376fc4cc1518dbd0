"""Batches for the image models: synthetic, or decoded from a folder in every step."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError
from orchestrator.job import Context
from orchestrator.workloads.batches import Batch, Batches, Pool, rank_random, shard, synthetic_classes
from orchestrator.workloads.params import Settings

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def load(settings: Settings, ctx: Context, *, channels: int, channels_first: bool) -> tuple[Batches, int]:
    """The same images for both frameworks, each in its own order of axes, and the number of classes."""
    axes = (2, 0, 1) if channels_first else (0, 1, 2)
    batches: Batches
    if settings.data is None:
        classes = settings.classes
        pool = synthetic_classes(ctx, (settings.image_size, settings.image_size, channels), classes)
        inputs = np.ascontiguousarray(pool.inputs.transpose(0, 1, *(axis + 2 for axis in axes)))
        batches = Pool(inputs, _targets(pool.targets, classes, settings.multi_label))
    else:
        folder = list_folder(Path(settings.data).expanduser(), ctx.params.get("classes"), settings.classes)
        classes, batches = folder.classes, _Decoded(folder, settings, ctx, channels, axes)
    return _Augmented(batches, settings.augment, ctx) if settings.augment else batches, classes


def _targets(labels: np.ndarray, classes: int, multi_label: bool) -> np.ndarray:
    return (labels[..., None] == np.arange(classes)).astype(np.float32) if multi_label else labels


@dataclass(frozen=True)
class Folder:
    name: str
    paths: list[str]
    labels: np.ndarray
    classes: int


def list_folder(root: Path, classes: int | None, default_classes: int) -> Folder:
    """An image's class is the name of the folder that holds it. With only one such name, classes are dealt in turn."""
    found = []
    for parent, subfolders, files in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        wanted = [name for name in files if name.lower().endswith(_SUFFIXES) and not name.startswith(".")]
        group = Path(parent).name
        found += [(f"{parent}{os.sep}{name}", group) for name in wanted]
    if not found:
        raise InputError(f"params.data: {root} holds no images ({', '.join(_SUFFIXES)}). Check the path.")
    found.sort()  # Every rank must number the files alike.
    names, labels = np.unique([group for _, group in found], return_inverse=True)
    if len(names) == 1:
        classes = classes or default_classes
        labels = np.arange(len(found)) % classes
    elif classes is None:
        classes = len(names)
    elif classes < len(names):
        raise InputError(f"params.classes is {classes}, but {root} has {len(names)}. Raise it or remove it.")
    return Folder(str(root), [path for path, _ in found], labels.astype(np.int64), classes)


class _Decoded(Batches):
    def __init__(self, folder: Folder, settings: Settings, ctx: Context, channels: int, axes: tuple[int, ...]) -> None:
        self.folder, self.settings, self.channels, self.axes = folder, settings, channels, axes
        self.order = shard(ctx, len(folder.paths), folder.name)
        self.distinct = len(self.order)

    def load(self, index: int) -> Batch:
        chosen = self.order[index]
        pixels = np.stack([self._decode(self.folder.paths[sample]) for sample in chosen])
        targets = _targets(self.folder.labels[chosen], self.folder.classes, self.settings.multi_label)
        return pixels.astype(np.float32, order="C") / 127.5 - 1, targets

    def _decode(self, path: str) -> np.ndarray:
        from PIL import Image

        side = self.settings.image_size
        try:
            with Image.open(path) as image:
                # Pillow would clip 16-bit shades, not scale them.
                shades = image.point(lambda shade: shade / 257) if image.mode == "I;16" else image
                coloured = shades.convert("L" if self.channels == 1 else "RGB")
                small = coloured.resize((side, side), Image.Resampling.BILINEAR)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"{path}: cannot be read as an image ({error}). Replace it or remove it.") from None
        return np.asarray(small).reshape(side, side, self.channels).transpose(self.axes)


class _Augmented(Batches):
    """Jitters contrast and brightness in plain Python, which holds the interpreter lock as hand-written loaders do."""

    def __init__(self, source: Batches, passes: int, ctx: Context) -> None:
        self.source, self.passes, self.ctx, self.distinct = source, passes, ctx, source.distinct

    def load(self, index: int) -> Batch:
        images, targets = self.source.load(index)
        random, jittered = rank_random(self.ctx, index), np.empty_like(images)
        for number, image in enumerate(images):
            values = image.ravel().tolist()
            for gain, shift in random.normal((1, 0), 0.1 / self.passes, (self.passes, 2)).tolist():
                values = [value * gain + shift for value in values]
            jittered[number] = np.reshape(values, image.shape)
        return jittered, targets
