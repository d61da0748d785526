"""Compare `torch_side.datasets` with Keras on the same files. No test leaves the loopback."""

import gzip
import hashlib
import inspect
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import keras
import numpy as np
import pytest
import tf_keras
from keras.src.backend import config as keras_config
from keras.src.utils import file_utils
from tf_keras.src.utils import data_utils

from parity import InputError
from tests.helpers.data import FASHION_MNIST
from tests.torch_side.dataset_files import (
    PROTOCOLS,
    encode_npz,
    encode_pickle,
    encode_tar,
    encode_zip,
)
from torch_side import datasets
from torch_side.datasets import cache, cifar10, cifar100, fashion_mnist, get_file, imdb, mnist

pytestmark = pytest.mark.third_party_warnings

LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])
MODULE_NAMES = [name for name in datasets.__all__ if name != "get_file"]
KERAS_BASE_URL = cache.BASE_URL


class FileHandler(BaseHTTPRequestHandler):
    """Serve `server.files`. A name that starts with "truncated" gets an incomplete response."""

    def do_GET(self):
        name = self.path.removeprefix("/")
        self.server.requests.append(name)
        content = self.server.files.get(name)
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", len(content or b"") + name.startswith("truncated"))
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def running_server():
    with HTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def server(running_server, monkeypatch):
    """Point our downloads at the loopback server, and disable those of Keras."""
    running_server.files, running_server.requests = {}, []
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(cache, "BASE_URL", running_server.url)
    for module in (file_utils, data_utils):
        monkeypatch.setattr(module, "urlretrieve", lambda url, *_: pytest.fail(f"Fetched {url}"))
        monkeypatch.setattr(module, "validate_file", lambda *_, **__: True)
    return running_server


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KERAS_HOME", raising=False)
    monkeypatch.setattr(keras_config, "_KERAS_DIR", str(tmp_path / ".keras"))
    directory = tmp_path / ".keras" / "datasets"
    directory.mkdir(parents=True)
    return directory


def assert_same_dataset(actual, expected):
    for actual_split, expected_split in zip(actual, expected, strict=True):
        for array, expected_array in zip(actual_split, expected_split, strict=True):
            assert (array.shape, array.dtype) == (expected_array.shape, expected_array.dtype)
            assert np.array_equal(array, expected_array)


def assert_equals_keras(name, library=keras, **options):
    expected = getattr(library.datasets, name).load_data(**options)
    assert_same_dataset(getattr(datasets, name).load_data(**options), expected)


def make_arrays(make_samples, row_counts):
    """Return the arrays `x<suffix>` and `y<suffix>` for `row_counts`, a dict by suffix."""
    rng = np.random.default_rng(0)
    arrays = {}
    for suffix, count in row_counts.items():
        arrays[f"x{suffix}"] = make_samples(rng, count)
        arrays[f"y{suffix}"] = rng.integers(10, size=count, dtype="int16")
    return arrays


def make_images(rng, count):
    return rng.integers(256, size=(count, 28, 28), dtype="uint8")


def make_sequences(rng, count):
    words = [1, 2, 3, 5, 8, 75, 77, 300, 19787, 70000]
    return np.array([rng.choice(words, rng.integers(1, 12)).tolist() for _ in range(count)], object)


def encode_mnist():
    return encode_npz(make_arrays(make_images, {"_train": 3, "_test": 2}))


def write_corpus(directory, name, make_samples=make_sequences, protocol=3):
    row_counts = {"_train": 40, "_test": 30} if name == "imdb" else {"": 61}
    content = encode_npz(make_arrays(make_samples, row_counts), protocol)
    (directory / f"{name}.npz").write_bytes(content)


def encode_cifar(archive, label_keys, row_count, protocol="python2"):
    rng = np.random.default_rng(0)
    files = {f"{archive.directory}/readme.html": b"<html>"}
    for name in reversed(archive.batch_names):
        batch = {key: rng.integers(100, size=row_count).tolist() for key in label_keys}
        batch[b"data"] = rng.integers(256, size=(row_count, 3072), dtype="uint8")
        batch[b"filenames"] = [b"image.png"] * row_count
        files[f"{archive.directory}/{name}"] = encode_pickle(batch, protocol)
    return encode_tar(files)


def encode_cifar100(protocol="python2"):
    return encode_cifar(cifar100._ARCHIVE, [b"fine_labels", b"coarse_labels"], 3, protocol)


def list_files(directory):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@LIBRARIES
@pytest.mark.parametrize("name", MODULE_NAMES)
def test_signature_starts_with_the_parameters_of_keras(library, name):
    reference = getattr(library.datasets, name, None) or getattr(keras.datasets, name)
    expected, actual = (
        [
            (parameter.name, parameter.default)
            for parameter in inspect.signature(module.load_data).parameters.values()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        for module in (reference, getattr(datasets, name))
    )
    assert actual[: len(expected)] == expected


@pytest.mark.parametrize(
    ("name", "function_name"),
    [(name, "load_data") for name in MODULE_NAMES]
    + [("imdb", "get_word_index"), ("reuters", "get_word_index")],
)
def test_url_and_checksum_equal_keras(name, function_name, server, monkeypatch):
    class DownloadError(Exception):
        pass

    def record_request(*arguments, **options):
        raise DownloadError(options["origin"], options["file_hash"])

    keras_function = getattr(getattr(keras.datasets, name), function_name)
    monkeypatch.setitem(keras_function.__globals__, "get_file", record_request)
    with pytest.raises(DownloadError) as request:
        keras_function()
    url, checksum = request.value.args
    server.files[url.removeprefix(KERAS_BASE_URL)] = b"other content"
    with pytest.raises(InputError, match=f"checksum is not {checksum}"):
        getattr(getattr(datasets, name), function_name)()


@LIBRARIES
def test_mnist_equals_keras(library, cache_directory):
    (cache_directory / "digits.npz").write_bytes(encode_mnist())
    assert_equals_keras("mnist", library, path="digits.npz")


def test_fashion_mnist_equals_keras(cache_directory):
    directory = cache_directory / "fashion-mnist"
    directory.mkdir()
    for kind, header_size, row_size in [("labels-idx1", 8, 1), ("images-idx3", 16, 784)]:
        content = (FASHION_MNIST / f"t10k-{kind}-ubyte.gz").read_bytes()
        (directory / f"t10k-{kind}-ubyte.gz").write_bytes(content)
        excerpt = gzip.decompress(content)[: header_size + 5 * row_size]
        (directory / f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(excerpt))
    assert_equals_keras("fashion_mnist")
    assert fashion_mnist.load_data()[0][0].flags.writeable


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("boston_housing", {}),
        ("boston_housing", {"test_split": 0, "seed": 1}),
        ("california_housing", {"test_split": 0.33}),
        ("california_housing", {"version": "small"}),
    ],
)
def test_housing_equals_keras(name, options, cache_directory):
    arrays = make_arrays(lambda rng, count: rng.random((count, 8), "float32"), {"": 611})
    np.savez(cache_directory / f"{name}.npz", **arrays)
    assert_equals_keras(name, **options)


@pytest.mark.parametrize("name", ["imdb", "reuters"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_words": 80, "seed": 2},
        {"num_words": 400, "skip_top": 5, "oov_char": 9},
        {"skip_top": 5, "oov_char": None},
        {"maxlen": 7},
        {"maxlen": 3},
        {"maxlen": 7, "start_char": None, "index_from": 0},
        {"start_char": 0, "index_from": 10},
    ],
)
def test_corpus_equals_keras(name, options, cache_directory):
    write_corpus(cache_directory, name)
    assert_equals_keras(name, **options)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("name", ["imdb", "reuters"])
def test_corpus_of_each_protocol_equals_tf_keras(name, protocol, cache_directory):
    write_corpus(cache_directory, name, protocol=protocol)
    assert_equals_keras(name, tf_keras, num_words=100)


@pytest.mark.parametrize(
    "make_samples",
    [
        lambda rng, count: rng.integers(1, 256, (count, 4)),
        lambda rng, count: rng.integers(1, 256, (count, 4)).astype(object),
        lambda rng, count: np.array(list(map(np.array, make_sequences(rng, count))), object),
    ],
    ids=["matrix", "object matrix", "ragged arrays"],
)
def test_corpus_of_arrays_equals_keras(make_samples, cache_directory):
    write_corpus(cache_directory, "reuters", make_samples)
    assert_equals_keras("reuters", test_split=0.5)


@pytest.mark.parametrize("name", ["imdb", "reuters"])
def test_maxlen_that_drops_all_samples_is_rejected(name, cache_directory):
    write_corpus(cache_directory, name)
    with pytest.raises(InputError, match="Increase maxlen"):
        getattr(datasets, name).load_data(maxlen=2)


def test_word_index_and_label_names_equal_keras(cache_directory):
    for name in ("imdb", "reuters"):
        (cache_directory / f"{name}_word_index.json").write_text(json.dumps({"é": 2, name: 1}))
        expected = getattr(keras.datasets, name).get_word_index()
        assert list(getattr(datasets, name).get_word_index().items()) == list(expected.items())
    assert datasets.reuters.get_label_names() == keras.datasets.reuters.get_label_names()


@pytest.mark.parametrize("label_mode", ["fine", "coarse"])
@pytest.mark.parametrize(
    ("library", "suffix"), [(keras, "-target_archive"), (tf_keras, ".tar.gz")], ids=["3", "2"]
)
def test_cifar100_archive_and_directory_equal_keras(library, suffix, label_mode, cache_directory):
    path = cache_directory / f"cifar-100-python{suffix}"
    path.write_bytes(encode_cifar100())
    from_archive = cifar100.load_data(label_mode)
    expected = library.datasets.cifar100.load_data(label_mode)  # This extracts the archive.
    assert_same_dataset(from_archive, expected)
    path.unlink()
    assert_same_dataset(cifar100.load_data(label_mode), expected)


def test_cifar10_equals_keras(cache_directory):
    content = encode_cifar(cifar10._ARCHIVE, [b"labels"], row_count=1, protocol=4)
    (cache_directory / "cifar-10-batches-py-target_archive").write_bytes(content)
    actual = cifar10.load_data()
    # Keras broadcasts each training batch to 10,000 rows.
    (x_train, y_train), test = keras.datasets.cifar10.load_data()
    assert_same_dataset(actual, ((x_train[::10000], y_train[::10000]), test))


def test_download_is_cached_for_keras(server, cache_directory, monkeypatch):
    content = server.files["mnist.npz"] = encode_mnist()
    monkeypatch.setattr(mnist, "_CHECKSUM", hashlib.sha256(content).hexdigest())
    mnist.load_data()
    assert_equals_keras("mnist")
    assert server.requests == ["mnist.npz"]
    assert list_files(cache_directory) == {"mnist.npz": content}


def test_keras_home_precedes_the_default_cache(cache_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "home"))
    (cache_directory / "imdb_word_index.json").write_text('{"default": 1}')
    assert imdb.get_word_index() == {"default": 1}
    (tmp_path / "home" / "datasets").mkdir(parents=True)
    (tmp_path / "home" / "datasets" / "imdb_word_index.json").write_text('{"home": 1}')
    assert imdb.get_word_index() == {"home": 1}


@pytest.mark.parametrize(
    ("name", "file_hash", "message"),
    [
        ("missing", None, "404"),
        ("truncated", None, "after 3 of 4 bytes"),
        ("complete", "0" * 32, "checksum"),
    ],
)
def test_failed_download_leaves_no_file(name, file_hash, message, server, cache_directory):
    server.files.update(truncated=b"abc", complete=b"abc")
    with pytest.raises(InputError, match=f"{message}.*copy the file to"):
        get_file(origin=server.url + name, file_hash=file_hash)
    assert list_files(cache_directory) == {}


@pytest.mark.parametrize(
    ("module", "name", "content", "cause"),
    [
        (mnist, "mnist.npz", encode_mnist()[:-30], "not a zip file"),
        (mnist, "mnist.npz", encode_npz({"x": np.zeros(1)}), "x_train"),
        (
            imdb,
            "imdb.npz",
            encode_npz({"x_train": np.zeros(1), "y_train": np.zeros(2)}),
            "2 labels",
        ),
        (
            imdb,
            "imdb.npz",
            encode_npz({"x_train": np.array([range(2), None], object), "y_train": np.zeros(2)}),
            "unsupported call of 'builtins.range'",
        ),
        (fashion_mnist, "fashion-mnist/train-labels-idx1-ubyte.gz", b"<html>", "Not a gzipped"),
        (cifar100, "cifar-100-python.tar.gz", encode_cifar100()[:-4000], "ended before"),
        (cifar100, "cifar-100-python.tar.gz", encode_tar({"a": b""}), "no file train"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_damaged_file_is_reported(module, name, content, cause, cache_directory):
    (cache_directory / name).parent.mkdir(exist_ok=True)
    (cache_directory / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{cause}.*Delete it"):
        module.load_data()


@pytest.mark.parametrize(
    ("remote_name", "options"),
    [
        ("data.zip", {}),
        ("data.zip", {"fname": "other.bin", "cache_subdir": "a/b"}),
        ("data.zip", {"extract": True}),
        ("data.zip", {"fname": "data.v1.zip", "extract": True, "cache_dir": "~"}),
        ("data.tar.gz", {"fname": "data", "untar": True, "cache_dir": "~", "cache_subdir": ""}),
    ],
)
def test_get_file_equals_keras(remote_name, options, server, tmp_path, monkeypatch):
    files = {"root/a.txt": b"a", "root/nested/b.txt": b"b"}
    server.files["data.zip"] = encode_zip(files)
    server.files["data.tar.gz"] = encode_tar(files, {"root/link.txt": "a.txt"})
    monkeypatch.setattr(
        file_utils,
        "urlretrieve",
        lambda _, path, __: Path(path).write_bytes(server.files[remote_name]),
    )
    results = []
    for function in (keras.utils.get_file, get_file):
        path = function(origin=server.url + remote_name, **options)
        results.append((path, list_files(tmp_path)))
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
    assert results[1] == results[0]


def test_get_file_replaces_only_an_outdated_file(server, cache_directory):
    server.files["a"] = b"new"
    (cache_directory / "a").write_bytes(b"old")
    assert Path(get_file("a", server.url + "a")).read_bytes() == b"old"
    for _ in range(2):
        path = get_file("a", server.url + "a", file_hash=hashlib.md5(b"new").hexdigest())
    assert (Path(path).read_bytes(), server.requests) == (b"new", ["a"])
    get_file("a", server.url + "a", force_download=True)
    assert server.requests == ["a", "a"]


@pytest.mark.parametrize("is_tar", [True, False])
def test_extraction_stays_in_its_directory(is_tar, server, tmp_path):
    files = {"../relative": b"x", str(tmp_path / "absolute"): b"x", "safe": b"x"}
    links = {"link": str(tmp_path), "cycle": "cycle"}
    server.files["a"] = encode_tar(files, links) if is_tar else encode_zip(files)
    with pytest.warns(UserWarning, match="unsafe member"):
        get_file("a", server.url + "a", extract=True)
    assert sorted(list_files(tmp_path)) == [".keras/datasets/a/safe", ".keras/datasets/a_archive"]
    assert not any(map(Path.is_symlink, tmp_path.rglob("*")))


def test_get_file_rejects_a_truncated_archive_and_a_path(server):
    server.files["a.zip"] = encode_zip({"a": b"a"})[:-30]
    with pytest.raises(InputError, match=r"not a zip file.*Delete it"):
        get_file("a.zip", server.url + "a.zip", extract=True)
    with pytest.raises(InputError, match="not a file name"):
        get_file("../a.zip", server.url + "a.zip")
