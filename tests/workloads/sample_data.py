"""A small table and a small folder of images, each with something to learn."""

import numpy as np
from PIL import Image

HEADER = ["length", "weight", "price", "kind"]


def table_rows():
    random = np.random.default_rng(0)
    for row in range(48):
        length, weight = random.normal((2 * (row % 3), 1500), (0.4, 300))
        yield [f"{length:.2f}", f"{weight:.1f}", f"{3 * length + weight / 500:.2f}", ("rosé", "red", "white")[row % 3]]


def write_table(path, rows=None, separator=",", top="", encoding="utf-8", newline="\n"):
    lines = [separator.join(row) for row in [HEADER, *(table_rows() if rows is None else rows)]]
    path.write_text(top + "\n".join(lines) + "\n", encoding=encoding, newline=newline)
    return path


def write_images(folder):
    """Six dark and six light images. Each is one flat shade of its own, by which it can be told after decoding."""
    for number in range(12):
        kind, shade = ("dark", 10 * number) if number < 6 else ("light", 100 + 10 * number)
        (folder / kind).mkdir(parents=True, exist_ok=True)
        image = Image.new("L", (20 + number, 30), shade).convert(("L", "RGB", "RGBA")[number % 3])
        image.save(folder / kind / f"{number} é.{'PNG' if number % 3 else 'bmp'}")
    return folder
