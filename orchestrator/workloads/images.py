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
    """Return the batches and the number of classes. Both frameworks get the same images, in their order of axes."""
    axes = (2, 0, 1) if channels_first else (0, 1, 2)
    batches: Batches
    if settings.data is None:
        classes = settings.classes
        pool = synthetic_classes(ctx, (settings.image_size, settings.image_size, channels), classes)
        image_axes = [axis + 2 for axis in axes]  # A pool's first two axes are the batch and the sample.
        inputs = np.ascontiguousarray(pool.inputs.transpose(0, 1, *image_axes))
        batches = Pool(inputs, _targets(pool.targets, classes, settings.multi_label))
    else:
        folder = list_folder(Path(settings.data).expanduser(), ctx.params.get("classes"), settings.classes)
        classes = folder.classes
        batches = _Decoded(folder, settings, ctx, channels, axes)
    if settings.augment:
        batches = _Augmented(batches, settings.augment, ctx)
    return batches, classes


def _targets(labels: np.ndarray, classes: int, multi_label: bool) -> np.ndarray:
    """Return the labels as they are, or one-hot for a multi-label loss."""
    if not multi_label:
        return labels
    return (labels[..., None] == np.arange(classes)).astype(np.float32)


@dataclass(frozen=True)
class ImageFolder:
    """The image files under a folder, and the class number of each."""

    name: str
    paths: list[str]
    labels: np.ndarray
    classes: int


def list_folder(root: Path, classes: int | None, default_classes: int) -> ImageFolder:
    """List the images under `root`, each with the name of the folder that holds it as its class.

    If all the images are in folders of one name, they are dealt to the classes in turn.
    """
    class_names = _class_name_by_path(root)
    if not class_names:
        raise InputError(f"params.data: {root} holds no images ({', '.join(_SUFFIXES)}). Check the path.")
    paths = sorted(class_names)  # Every rank must number the files alike.
    names, labels = np.unique([class_names[path] for path in paths], return_inverse=True)
    if len(names) == 1:
        classes = classes or default_classes
        labels = np.arange(len(paths)) % classes
    elif classes is None:
        classes = len(names)
    elif classes < len(names):
        raise InputError(f"params.classes is {classes}, but {root} has {len(names)}. Raise it or remove it.")
    return ImageFolder(str(root), paths, labels.astype(np.int64), classes)


def _class_name_by_path(root: Path) -> dict[str, str]:
    """Map each image under `root` to the name of its folder, leaving out hidden files and macOS's leftovers."""
    class_names = {}
    for parent, subfolders, files in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        class_name = Path(parent).name
        for name in files:
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                class_names[f"{parent}{os.sep}{name}"] = class_name
    return class_names


class _Decoded(Batches):
    """Batches that are read from image files and resized anew in every step, with values from -1 to 1."""

    def __init__(
        self, folder: ImageFolder, settings: Settings, ctx: Context, channels: int, axes: tuple[int, ...]
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.channels = channels
        self.axes = axes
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
        self.source = source
        self.passes = passes
        self.ctx = ctx
        self.distinct = source.distinct

    def load(self, index: int) -> Batch:
        images, targets = self.source.load(index)
        random = rank_random(self.ctx, index)
        jittered = np.empty_like(images)
        for number, image in enumerate(images):
            values = image.ravel().tolist()
            for gain, shift in random.normal((1, 0), 0.1 / self.passes, (self.passes, 2)).tolist():
                values = [value * gain + shift for value in values]
            jittered[number] = np.reshape(values, image.shape)
        return jittered, targets
