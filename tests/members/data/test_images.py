import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from analysis.io.errors import InputError
from members.data.images import augmentation
from members.data.images import encoder as image_encoder

WHOLE = {"validation": 0, "test": 0}


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(0, 256, (20, 8, 6, 3), dtype=np.uint8)


@pytest.fixture
def folder(tmp_path, pixels):
    for index, image in enumerate(pixels):
        file = tmp_path / "pets" / ("cat" if index < 10 else "dog") / f"{index:02}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    return tmp_path / "pets"


def test_class_folders(load, folder, pixels, batch):
    (folder / "cat" / "notes.txt").write_text("no image")
    (folder / "cat" / "._00.png").write_text("macOS leaves these")
    pq.write_table(pa.table({"prediction": [1]}), folder / "predictions.parquet")
    data = load(folder, scaling="none", **WHOLE)
    assert (data.info.names, data.info.input_shape) == (["cat", "dog"], [3, 8, 6])
    assert data.splits["train"].targets.tolist() == [0] * 10 + [1] * 10
    expected = pixels.transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(batch(data.splits["train"]), expected, atol=1e-6)


def test_channels_are_standardised(load, folder, batch):
    inputs = batch(load(folder).splits["train"])
    np.testing.assert_allclose(inputs.mean((0, 2, 3)), 0, atol=1e-5)
    np.testing.assert_allclose(inputs.std((0, 2, 3), correction=0), 1, atol=1e-5)


def test_mixed_sizes_and_modes_give_the_same_grey(load, tmp_path, batch):
    images = {
        "a/grey.png": Image.new("L", (5, 9), 102),
        "a/palette.gif": Image.new("L", (12, 12), 102).convert("P"),
        "a/deep.png": Image.fromarray(np.full((7, 7), 102 * 257, np.uint16)),
        "b/colour.JPG": Image.new("RGB", (30, 20), (102,) * 3),
        "b/print.tiff": Image.new("CMYK", (8, 8), (153, 153, 153, 0)),
        "b/clear.png": Image.new("RGBA", (8, 8), (0, 0, 0, 153)),
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name)
    inputs = batch(load(tmp_path, image_size=[4, 5], scaling="none", **WHOLE).splits["train"])
    np.testing.assert_allclose(inputs, np.full((6, 3, 4, 5), 0.4), atol=1 / 255)


def test_lazy_images_equal_those_in_memory(load, folder, batch):
    eager, lazy = (load(folder, augment=["crop", "flip"], memory_gb=gb) for gb in (1, 0))
    assert eager.splits["train"].pixels is not None and lazy.splits["train"].pixels is None
    assert eager.fingerprint == lazy.fingerprint
    shipped = pickle.loads(pickle.dumps(lazy.splits["train"]))
    assert batch(shipped, 7).equal(batch(eager.splits["train"], 7))


def test_threads_decode_the_same_pixels(load, folder, batch, monkeypatch):
    train = load(folder, image_size=100, memory_gb=0).splits["train"]
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(batch(train))
    assert found[0].equal(found[1])


def test_decoded_images_are_cached_by_content(load, folder, batch, cache, monkeypatch):
    monkeypatch.setattr(image_encoder, "_WORTH_CACHING", 1)
    first, second = (batch(load(folder, scaling="none", **WHOLE).splits["train"]) for _ in "12")
    assert first.equal(second) and len(list(cache.rglob("*.npy"))) == 1
    Image.new("RGB", (6, 8)).save(folder / "cat" / "00.png")
    assert not batch(load(folder, scaling="none", **WHOLE).splits["train"])[0].any()


def test_split_folders(load, folder, tmp_path):
    (tmp_path / "all" / "val" / "dog").mkdir(parents=True)
    (folder / "dog" / "19.png").rename(tmp_path / "all" / "val" / "dog" / "19.png")
    folder.rename(tmp_path / "all" / "train")
    assert load(tmp_path / "all").splits["validation"].targets.tolist() == [1]


def test_broken_image_is_named(load, folder):
    (folder / "dog" / "15.png").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"15\.png: not an image"):
        load(folder)


def test_images_without_class_folders(load, folder):
    with pytest.raises(InputError, match="one folder per class"):
        load(folder / "cat")


def test_hugging_face_parquet_equals_the_pixels(load, tmp_path, pixels, batch):
    def png(image):
        Image.fromarray(image).save(stream := io.BytesIO(), "png")
        return {"bytes": stream.getvalue(), "path": None}

    labels = np.arange(20) % 2
    features = {"info": {"features": {"label": {"names": ["dog", "cat"]}}}}
    table = pa.table({"img": list(map(png, pixels)), "label": labels})
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    for name, start, count in (("train-0", 0, 8), ("train-1", 8, 8), ("test-0", 16, 4)):
        pq.write_table(table.slice(start, count), tmp_path / f"{name}.parquet")
    data = load(tmp_path)
    arrays = load({"train": (pixels[:16], labels[:16]), "test": (pixels[16:], labels[16:])})
    assert data.info.names == ["dog", "cat"]
    for name, split in data.splits.items():
        assert batch(split).equal(batch(arrays.splits[name]))
        np.testing.assert_array_equal(split.targets, arrays.splits[name].targets)


def test_augmentation_depends_on_the_seed_alone(load, folder, batch):
    train = load(folder, augment=["crop", "flip"]).splits["train"]
    assert batch(train, 1).equal(batch(train, 1))
    assert not batch(train, 1).equal(batch(train, 2))
    assert batch(train).equal(batch(load(folder).splits["train"], 1))


def test_both_ways_to_augment_equal_a_crop_and_flip_of_each_image(pixels):
    moves = augmentation.draw_moves(20, padding=2, flip=True, seed=0)
    assert [sorted(set(row)) for row in moves.tolist()] == [[0, 1, 2, 3, 4]] * 2 + [[0, 1]]
    padded = np.pad(pixels, ((0, 0), (2, 2), (2, 2), (0, 0)))
    expected = [
        image[top : top + 8, left : left + 6][:, :: -1 if flip else 1]
        for image, (top, left, flip) in zip(padded, moves.T, strict=True)
    ]
    np.testing.assert_array_equal(augmentation.move_on_host(pixels, moves, 2), expected)
    gathered = augmentation.move_on_device(torch.tensor(pixels), torch.tensor(moves), 2)
    np.testing.assert_array_equal(gathered, expected)


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100-subset", 100)])
def test_real_image_parquet(load, shared_data, name, classes):
    data = load(shared_data / name, limit=200)
    assert (data.info.input_shape, data.info.outputs) == ([3, 32, 32], classes)
    assert [len(split) for split in data.splits.values()] == [200] * 3


def write_folders(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for index in range(2):
            Image.new("L", (4, 4), len(folder) + index).save(root / folder / f"{index}.png")
    return root


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("TrainData", "testset"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_split_folders_by_longer_names(load, tmp_path, train, test):
    data = load(write_folders(tmp_path, f"{train}/a", f"{train}/b", f"{test}/b"), validation=0)
    assert data.info.names == ["a", "b"]
    assert data.splits["test"].targets.tolist() == [1, 1]


@pytest.mark.parametrize(
    "classes", [["car", "train"], ["bullet_train", "freight_train"], ["exam", "test", "train"]]
)
def test_a_class_may_be_called_as_a_split_is(load, tmp_path, classes):
    data = load(write_folders(tmp_path, *classes), **WHOLE)
    assert (data.info.names, len(data.splits["train"])) == (classes, 2 * len(classes))


def test_unclear_split_folders_are_named(load, tmp_path):
    unknown = write_folders(tmp_path / "unknown", "fit/a", "fit/b", "held/a", "held/b")
    assert "each hold the folders 'a'" in " ".join(load(unknown, **WHOLE).warnings)
    with pytest.raises(InputError, match="all name the train split"):
        load(write_folders(tmp_path / "two", "train_1/a", "train_2/a", "test_1/a"))


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65_535)])
def test_new_images_may_be_levels_or_fractions(load, pixels, batch, dtype, white):
    pixels = pixels.astype(dtype) * dtype(white // 255)
    prepare = load((pixels, np.arange(20) % 2), image_size=[8, 6]).preprocessor.prepare
    mixed = np.concatenate([pixels[:9] / white, pixels[9:]])
    for given in (np.float32(pixels / white), pixels.tolist(), mixed):
        torch.testing.assert_close(batch(prepare(given).split), batch(prepare(pixels).split))
    for unclear in (np.float32(pixels > white // 2), pixels - 1.0 * white):
        with pytest.raises(InputError, match="scale is unclear"):
            prepare(unclear)
