import functools
import gzip
import hashlib
import http.server
import pickle
import struct
import tarfile
import threading
import zipfile

import numpy as np
import pytest
import torchvision

from analysis.io.errors import InputError
from members.data import builtin

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Serves a folder on loopback, and points every download at it."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.folder, server.requests = folder, requests
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(builtin, "WINE_URL", url + "wine.zip")
        for name in ("MNIST", "FashionMNIST"):
            monkeypatch.setattr(getattr(torchvision.datasets, name), "mirrors", [url])
        for kind in (torchvision.datasets.CIFAR10, torchvision.datasets.CIFAR100):
            monkeypatch.setattr(kind, "url", url + kind.filename)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def md5(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


def serve_wine(folder, name, monkeypatch):
    rows = "".join(f"{n / 4};{n % 5 + 3}\n" for n in range(20))
    with zipfile.ZipFile(folder / "wine.zip", "w") as archive:
        archive.writestr("winequality-white.csv", '"alcohol";"quality"\n' + rows)


def serve_mnist(folder, name, monkeypatch):
    kind = torchvision.datasets.MNIST if name == "mnist" else torchvision.datasets.FashionMNIST
    for file, _ in kind.resources:
        array = PIXELS[:, 0, :28, :28] if "images" in file else LABELS
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        (folder / file).write_bytes(gzip.compress(header + array.tobytes()))
    monkeypatch.setattr(kind, "resources", [(f, md5(folder / f)) for f, _ in kind.resources])


def serve_cifar(folder, name, monkeypatch):
    kind = getattr(torchvision.datasets, name.upper())
    content = {"data": PIXELS.reshape(20, -1), "labels": LABELS.tolist()}
    file = folder / "batch"
    file.write_bytes(pickle.dumps(content | {kind.meta["key"]: list("abcdefghij")}))
    with tarfile.open(folder / kind.filename, "w:gz") as archive:
        archive.add(file, f"{kind.base_folder}/batch")
    monkeypatch.setattr(kind, "tgz_md5", md5(folder / kind.filename))
    monkeypatch.setattr(kind, "meta", kind.meta | {"filename": "batch", "md5": md5(file)})
    for key in ("train_list", "test_list"):
        monkeypatch.setattr(kind, key, [["batch", md5(file)]])


DOWNLOADS = {
    "wine_quality": (serve_wine, [1], "winequality-white.csv"),
    "mnist": (serve_mnist, [1, 28, 28], "train-images-idx3-ubyte.gz"),
    "fashion_mnist": (serve_mnist, [1, 28, 28], "train-images-idx3-ubyte.gz"),
    "cifar10": (serve_cifar, [3, 32, 32], "cifar-10-python.tar.gz"),
    "cifar100": (serve_cifar, [3, 32, 32], "cifar-100-python.tar.gz"),
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_download_happens_once(load, server, monkeypatch, capsys, name):
    serve, shape, _ = DOWNLOADS[name]
    serve(server.folder, name, monkeypatch)
    first = load(name)
    assert first.info.input_shape == shape and server.requests
    assert capsys.readouterr().out == ""
    server.requests.clear()
    assert load(name).fingerprint == first.fingerprint
    assert not server.requests


@pytest.mark.parametrize("name", DOWNLOADS)
def test_failed_download_says_where_the_files_go(load, cache, name):
    with pytest.raises(InputError, match=f"Could not download {name}") as caught:
        load(name)
    message = str(caught.value)
    assert DOWNLOADS[name][2] in message and str(cache) in message and "\n" not in message


@pytest.mark.parametrize("name", ["wine_quality", "mnist", "cifar10"])
def test_damaged_download_is_not_kept(load, server, monkeypatch, name):
    serve, shape, _ = DOWNLOADS[name]
    serve(server.folder, name, monkeypatch)
    whole = {file: file.read_bytes() for file in server.folder.iterdir()}
    for file, content in whole.items():
        file.write_bytes(content[:-30])
    with pytest.raises(InputError, match="Could not download"):
        load(name)
    for file, content in whole.items():
        file.write_bytes(content)
    assert load(name).info.input_shape == shape


def test_files_put_where_the_message_says_are_used(load, server, cache, monkeypatch, batch):
    cache.mkdir()
    serve_cifar(cache, "cifar10", monkeypatch)
    data = load("cifar10", scaling="none")
    np.testing.assert_allclose(batch(data.splits["test"]), PIXELS / 255, atol=1e-6)
    assert data.info.names == list("abcdefghij") and not server.requests


@pytest.mark.parametrize(
    ("name", "task", "examples", "inputs"),
    [("digits", "classification", 1797, 64), ("diabetes", "regression", 442, 10)],
)
def test_bundled_data(load, server, name, task, examples, inputs):
    data = load(name)
    assert (data.info.task, data.info.input_shape) == (task, [inputs])
    assert sum(map(len, data.splits.values())) == examples and not server.requests


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("digit", "Did you mean digits"),
        ("absent.csv", "does not exist"),
        ("https://127.0.0.1/b.csv", "Download"),
    ],
)
def test_unknown_source(load, source, cause):
    with pytest.raises(InputError, match=cause):
        load(source)
