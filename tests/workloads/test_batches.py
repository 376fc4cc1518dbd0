"""Sharding, and the images that a folder gives."""

import numpy as np
import pytest
from PIL import Image

from orchestrator import Context, InputError
from orchestrator.workloads import images, settings_for, table
from orchestrator.workloads.batches import Points, sequences, shard
from tests.workloads.sample_data import write_images, write_table


def load_images(ctx, channels_first=False):
    return images.load(settings_for("resnet", ctx), ctx, channels=3, channels_first=channels_first)


SOURCES = {
    "polynomial": (Points, {}),
    "mlp": (lambda ctx: table.load(settings_for("mlp", ctx), ctx)[0], {}),
    "table": (lambda ctx: table.load(settings_for("mlp", ctx), ctx)[0], {"data": "table.csv"}),
    "images": (lambda ctx: load_images(ctx)[0], {"augment": 1}),
    "folder": (lambda ctx: load_images(ctx)[0], {"data": "images"}),
    "tokens": (lambda ctx: sequences(64, 50_000, ctx), {}),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "table.csv")
    return write_images(tmp_path / "images")


@pytest.mark.parametrize("source", SOURCES)
def test_ranks_get_full_batches_of_their_own_in_the_order_of_the_seed(folder, source):
    make, params = SOURCES[source]

    def samples(rank, seed):
        batches = make(Context(batch_per_worker=5, params=params, seed=seed, workers=2, rank=rank, world_size=2))
        return [sample.tobytes() for step in range(10) for sample in batches[step][0]]

    assert len(samples(0, 1)) == len(samples(1, 1)) == 50
    assert not set(samples(0, 1)) & set(samples(1, 1))
    assert samples(0, 1) == samples(0, 1) != samples(0, 2)


@pytest.mark.parametrize(("samples", "batch", "ranks"), [(48, 4, 2), (49, 4, 3), (5, 32, 4), (7, 1, 1)])
def test_shards_hold_every_sample_once_and_are_equally_long(samples, batch, ranks):
    shards = [
        shard(Context(batch_per_worker=batch, rank=rank, world_size=ranks), samples, "x") for rank in range(ranks)
    ]
    assert {own.shape for own in shards} == {(-(-samples // (batch * ranks)), batch)}
    assert sorted(sample for own in shards for sample in np.unique(own)) == list(range(samples))


def test_fewer_samples_than_workers():
    with pytest.raises(InputError, match="3 samples can't be shared by 4 workers"):
        shard(Context(world_size=4), 3, "x.csv")


def test_a_folder_gives_each_image_with_its_class(folder):
    for clutter in ("dark/._0.png", "dark/Thumbs.db", ".ipynb_checkpoints/0.png", "__MACOSX/0.png"):
        (folder / clutter).parent.mkdir(exist_ok=True)
        (folder / clutter).write_text("no image")
    batches, classes = load_images(
        Context(batch_per_worker=12, params={"data": "images", "image_size": 16}), channels_first=True
    )
    pixels, labels = batches[0]
    assert (classes, pixels.shape, pixels.dtype) == (2, (12, 3, 16, 16), np.float32)
    shades = ((pixels.mean(axis=(1, 2, 3)) + 1) * 127.5).round()
    assert sorted(shades[labels == 0]) == [0, 10, 20, 30, 40, 50]
    assert sorted(shades[labels == 1]) == [160, 170, 180, 190, 200, 210]


def test_sixteen_bit_images_keep_their_shades(tmp_path):
    Image.fromarray(np.full((16, 16), 2**15, np.uint16)).save(tmp_path / "scan.png")
    pixels, _ = load_images(Context(batch_per_worker=1, params={"data": str(tmp_path)}))[0][0]
    assert pixels == pytest.approx(0, abs=0.01)


def test_a_flat_folder_can_feed_a_tagger(folder):
    params = {"data": "images/dark", "classes": 8434, "multi_label": True}
    _, tags = load_images(Context(batch_per_worker=6, params=params))[0][0]
    assert tags.shape == (6, 8434)
    assert sorted(tags.argmax(axis=1)) == [0, 1, 2, 3, 4, 5]


def test_a_broken_image_is_named(folder):
    (folder / "dark/broken.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"dark.broken\.jpg: cannot be read as an image"):
        load_images(Context(batch_per_worker=13, params={"data": "images"}))[0][0]


def test_augmenting_jitters_the_pixels_and_keeps_the_labels():
    plain, jittered = (load_images(Context(batch_per_worker=2, params={"augment": n}))[0][0] for n in (0, 1))
    assert 0 < np.abs(jittered[0] - plain[0]).mean() < 0.5
    assert jittered[1].tolist() == plain[1].tolist()
