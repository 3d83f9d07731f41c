import io
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from analysis.io.errors import InputError
from members.data.images import augmentation
from members.data.images import encoder as image_encoder
from members.data.loading import load_data
from members.data.preprocessing import Preprocessor
from members.data.settings import DataSettings

WHOLE = {"validation": 0, "test": 0}
LABELS = np.arange(12) // 6
NOISE = np.random.default_rng(0).integers(0, 20, (12, 6, 5))
LEVELS = NOISE + 30 * LABELS[:, None, None]
DEEP = {
    "16.png": (LEVELS + 1000).astype(np.uint16),
    "16.tif": (LEVELS + 1000).astype(np.uint16),
    "16.pgm": (LEVELS + 1000).astype(np.uint16),
    "int.tif": (LEVELS - 100_000).astype(np.int32),
    "kelvin.tif": (LEVELS + 275).astype(np.float32),
    "small.tif": (LEVELS / 25).astype(np.float32),  # One class lies below 1, and one above.
}
COLOUR = np.random.default_rng(1).integers(0, 2**16, (12, 6, 5, 3)).astype(np.uint16)


def encoded(image, suffix):
    kind = Image.registered_extensions()[f".{suffix.rpartition('.')[2]}"]
    Image.fromarray(image).save(stream := io.BytesIO(), kind)
    return stream.getvalue()


def png(image, colour_type=2):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", image.shape[1], image.shape[0], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in image))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


def tiff(image, deflate=False):
    height, width, channels = image.shape
    body = zlib.compress(image.tobytes()) if deflate else image.tobytes()
    tags = {256: width, 257: height, 258: image.itemsize * 8, 259: 8 if deflate else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 122, 277: channels, 278: height, 279: len(body)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + body


@pytest.fixture
def save(tmp_path):
    def save(contents, suffix):
        for index, content in enumerate(contents):
            file = tmp_path / "set" / str(LABELS[index]) / f"{index:02}.{suffix}"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else encoded(content, suffix))
        return tmp_path / "set"

    return save


def standardised(pixels):
    pixels = pixels.reshape(*pixels.shape[:3], -1).astype(float)
    return ((pixels - pixels.mean((0, 1, 2))) / pixels.std((0, 1, 2))).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("suffix", DEEP)
def test_deep_files_are_scaled_by_the_training_set(load, save, batch, suffix, monkeypatch):
    monkeypatch.setattr(image_encoder, "_WORTH_CACHING", 1)
    folder, expected = save(DEEP[suffix], suffix), standardised(LEVELS)
    for memory_gb in (0, 1, 1):  # Lazily, into the cache, and out of it.
        data = load(folder, memory_gb=memory_gb, **WHOLE)
        np.testing.assert_allclose(batch(data.splits["train"]), expected, atol=1e-3)
    stored = Preprocessor.from_json(data.preprocessor.to_json())
    for one in ([folder / "1" / f"11.{suffix}"], DEEP[suffix][11], DEEP[suffix][11].astype(float)):
        np.testing.assert_allclose(batch(stored.prepare(one).split), expected[11:], atol=1e-3)


@pytest.mark.parametrize(
    ("write", "pixels"),
    [
        (png, COLOUR),
        (tiff, COLOUR),
        (lambda image: tiff(image, deflate=True), COLOUR),
        (tiff, COLOUR[..., :1].astype(np.uint32) << 16),
    ],
)
def test_colour_and_unsigned_pixels_keep_every_bit(load, save, batch, write, pixels):
    data = load(save(map(write, pixels), "tif"), **WHOLE)
    np.testing.assert_allclose(batch(data.splits["train"]), standardised(pixels), atol=1e-5)


def test_deep_parquet_and_arrays(load, tmp_path, batch):
    pixels = DEEP["kelvin.tif"]
    table = pa.table({"image": [encoded(image, "tif") for image in pixels], "label": LABELS})
    pq.write_table(table, tmp_path / "set.parquet")
    for source in (tmp_path / "set.parquet", (pixels, LABELS)):
        train = load(source, augment=["flip"], **WHOLE).splits["train"]
        np.testing.assert_allclose(batch(train), standardised(pixels), atol=1e-5)


def test_resizing_and_cropping_stay_within_the_training_range(load, save, batch):
    folder = save(DEEP["kelvin.tif"], "tif")
    train = load(folder, image_size=9, augment=["crop", "flip"], **WHOLE).splits["train"]
    plain, moved = batch(train), batch(train, 1)
    assert not moved.equal(plain) and moved.min() == plain.min() and moved.max() <= plain.max()
    assert plain[:6].max() < plain[6:].min()
    moves = augmentation.draw_moves(12, padding=2, flip=True, seed=0)
    np.testing.assert_array_equal(
        augmentation.move_on_device(torch.tensor(train.pixels), torch.tensor(moves), 2, 275.5),
        augmentation.move_on_host(train.pixels, moves, 2, 275.5),
    )


def test_pixels_without_a_value_count_as_the_mean(load, save, batch):
    pixels = DEEP["kelvin.tif"].copy()
    pixels[0, 0, :3] = np.nan, np.inf, np.finfo(np.float32).min
    inputs = batch(load(save(pixels, "tif"), **WHOLE).splits["train"])
    assert not inputs[0, 0, 0, :3].any() and inputs.std() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (LEVELS[0].astype(np.uint8), "has uint8 pixels and the training images float32"),
        (png(COLOUR[0, ..., :2], colour_type=4), "16-bit colour is read only as"),
        (b"P6 5 6 65535 " + COLOUR[0].tobytes(), "16-bit colour is read only as"),
        (tiff(COLOUR[0].astype(np.float32)), "float colour"),
    ],
    ids=["8 bits", "grey and alpha", "ppm", "float colour"],
)
def test_an_image_that_would_lose_its_signal_is_named(load, save, odd, message):
    with pytest.raises(InputError, match=rf"00\.tif.*{message}"):
        load(save([odd, *DEEP["kelvin.tif"][1:]], "tif"), **WHOLE)


def test_a_model_of_format_1_still_cuts_images_to_8_bits(save, batch):
    stored = {"format": 1, "kind": "images", "shape": [1, 6, 5], "mean": [0], "scale": [1]}
    inputs = Preprocessor.from_json(stored).prepare(save(DEEP["16.png"], "png")).split
    np.testing.assert_array_equal(batch(inputs)[:, 0], (DEEP["16.png"] / 257).round())


def test_an_image_size_beyond_the_memory_is_refused_before_decoding(save, monkeypatch):
    monkeypatch.setattr("analysis.io.memory.machine_memory", lambda: 8 * 10**9)
    with pytest.raises(InputError, match=r"8192 by 8192 needs at least 12\.9 GB.*data\.image_size"):
        load_data(
            DataSettings(source=save(DEEP["16.png"], "png"), image_size=8192, **WHOLE),
            batch_size=32,
        )
