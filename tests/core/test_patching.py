"""`intercept_calls` keeps everything that other code can observe about the original."""

import inspect
import pickle
import subprocess
import sys
from types import ModuleType

import pytest

from parity.core.patching import intercept_calls, stub_calls

pytestmark = pytest.mark.smoke

LIBRARY_SOURCE = '''
import functools, math, zlib

def scale(value, factor=2):
    """Multiply value by factor."""
    return value * factor

scale.unit = "metre"

@functools.lru_cache
def is_available():
    return True

Decompressor = type(zlib.decompressobj())

class Counter:
    limit = 10
    floor = math.floor

    def __init__(self, start=0):
        self.start = start

    def add(self, amount):
        return self.start + amount

    @staticmethod
    def negate(value):
        return -value

    @classmethod
    def get_name(cls):
        return cls.__name__

    @property
    def count(self):
        return self.start

    @count.setter
    def count(self, value):
        self.start = value
'''


def tag_result(original, *args, **kwargs):
    return "intercepted", original(*args, **kwargs)


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("patched_library")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(LIBRARY_SOURCE, vars(module))
    return module


@pytest.fixture
def package(library, monkeypatch):
    module = ModuleType("patched_package")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    vars(module).update(scale=library.scale, Counter=library.Counter, add=library.Counter(1).add)
    return module


def test_function_keeps_its_metadata(library):
    intercept_calls(library, "scale", tag_result)
    assert library.scale(3, factor=4) == ("intercepted", 12)
    assert str(inspect.signature(library.scale)) == "(value, factor=2)"
    assert (library.scale.__name__, library.scale.unit) == ("scale", "metre")
    assert library.scale.__doc__ == "Multiply value by factor."


def test_cached_function_keeps_its_interface(library):
    stub_calls(library, "is_available", False)
    library.is_available.cache_clear()
    assert library.is_available() is False
    assert library.is_available.cache_info().currsize == 0
    assert library.is_available.__wrapped__() is True


def test_reexported_function_is_replaced_where_it_is_defined(library, package):
    intercept_calls(package, "scale", tag_result)
    assert library.scale is package.scale


@pytest.mark.parametrize("name", ["scale", "Counter", "add"])
def test_replacement_is_picklable(package, name):
    intercept_calls(package, name, tag_result)
    replacement = getattr(package, name)
    assert pickle.loads(pickle.dumps(replacement)) is replacement


def test_class_members_keep_their_kind(library):
    for name in ("add", "negate", "get_name", "count", "floor"):
        intercept_calls(library.Counter, name, tag_result)
    counter = type("Derived", (library.Counter,), {})()
    counter.count = 5
    results = (
        counter.add(1),
        counter.negate(2),
        counter.get_name(),
        counter.count,
        counter.floor(1.5),
    )
    assert results == tuple(("intercepted", value) for value in (6, -2, "Derived", 5, 1))
    assert pickle.loads(pickle.dumps(library.Counter.add)) is library.Counter.add


def test_class_stays_a_class(library, package):
    intercept_calls(package, "Counter", lambda original, start=0: original(start + 1))
    counter = package.Counter(1)
    assert (type(counter), counter.start) == (library.Counter, 2)
    assert isinstance(counter, package.Counter | None)
    assert issubclass(library.Counter, package.Counter)
    assert pickle.loads(pickle.dumps(counter)).start == 2
    assert (package.Counter.limit, str(inspect.signature(package.Counter))) == (10, "(start=0)")


def test_subclass_of_a_replaced_class_is_an_ordinary_class(package):
    stub_calls(package, "Counter")

    class Derived(package.Counter):
        pass

    assert (type(Derived(3)), Derived(3).start) == (Derived, 3)
    assert isinstance(Derived(), package.Counter)
    assert not isinstance(Derived.__mro__[2](), Derived)


def test_final_class_can_be_replaced(library):
    stub_calls(library, "Decompressor", "stub")
    assert library.Decompressor() == "stub"
    assert isinstance(library.zlib.decompressobj(), library.Decompressor)
    assert library.Decompressor.flush.__name__ == "flush"


def test_patched_numpy_generators_keep_their_behavior():
    source = """
import copy, inspect, pickle
import numpy as np
from parity.runner.randomness import NumpyRandomTracker
signature = inspect.signature(np.random.default_rng)
expected = np.random.RandomState(3).rand()
NumpyRandomTracker()
assert inspect.signature(np.random.default_rng) == signature
for value in (np.random.seed, np.random.default_rng, np.random.RandomState):
    assert pickle.loads(pickle.dumps(value)) is value
assert copy.deepcopy(np.random.RandomState(seed=3)).rand() == expected
assert isinstance(np.random.mtrand._rand, np.random.RandomState)
class Derived(np.random.RandomState):
    pass
assert type(Derived(3)) is Derived and Derived(3).rand() == expected
"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
