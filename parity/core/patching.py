"""Patch attributes of other libraries, for a block or for the rest of the process."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce, update_wrapper
from types import ModuleType
from typing import Any

Interceptor = Callable[..., Any]
"""A function that receives the original callable, then the intercepted call's arguments."""

_ABSENT = object()
_CACHE_METHODS = ("cache_clear", "cache_info", "cache_parameters")
_SUBCLASSABLE_FLAG = 1 << 10  # Py_TPFLAGS_BASETYPE


@contextmanager
def patched(target: Any, **attributes: Any) -> Iterator[None]:
    """Set `attributes` on the instance or module `target` for a block, bypassing `__setattr__`."""
    namespace = vars(target)
    before = {name: namespace.get(name, _ABSENT) for name in attributes}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value


def find_imported(module: str, name: str) -> Any:
    """Return the attribute with the dotted `name` in an imported `module`, or else `None`."""
    try:
        return reduce(getattr, filter(None, name.split(".")), sys.modules[module])
    except (KeyError, AttributeError):
        return None


def intercept_calls(owner: Any, name: str, interceptor: Interceptor) -> None:
    """Route calls of `owner.name` through `interceptor`. `owner` is a module or a class.

    The replacement keeps the original's attributes, signature and picklability, and its kind:
    function, cached function, class, method, static method, class method or property. For a
    property, the getter is intercepted. A function that `owner` re-exports is also replaced in
    the module that defines it.
    """
    if isinstance(owner, ModuleType):
        _replace_module_attribute(owner, name, interceptor)
        return
    descriptor = inspect.getattr_static(owner, name)
    replacement: Any
    if isinstance(descriptor, property):
        assert descriptor.fget
        replacement = descriptor.getter(wrap_function(descriptor.fget, interceptor))
    elif isinstance(descriptor, staticmethod | classmethod):
        replacement = type(descriptor)(wrap_function(descriptor.__func__, interceptor))
    elif isinstance(descriptor, type):
        replacement = _wrap_class(descriptor, interceptor)
    elif hasattr(type(descriptor), "__get__"):
        replacement = wrap_function(descriptor, interceptor)
    else:  # A built-in function does not bind to instances.
        replacement = staticmethod(wrap_function(descriptor, interceptor))
    setattr(owner, name, replacement)


def stub_calls(owner: Any, name: str, result: Any = None) -> None:
    """Make `owner.name` return `result` without calling the original."""
    intercept_calls(owner, name, lambda *_, **__: result)


def wrap_function(original: Callable[..., Any], interceptor: Interceptor) -> Callable[..., Any]:
    """Return a function with the metadata of `original` that calls `interceptor`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return interceptor(original, *args, **kwargs)

    update_wrapper(wrapper, original)
    for name in _CACHE_METHODS:  # These belong to the type, so `update_wrapper` omits them.
        if hasattr(original, name):
            setattr(wrapper, name, getattr(original, name))
    return wrapper


def _replace_module_attribute(module: ModuleType, name: str, interceptor: Interceptor) -> None:
    original = getattr(module, name)
    is_class = isinstance(original, type)
    replacement: Any = (_wrap_class if is_class else wrap_function)(original, interceptor)
    vars(module)[name] = replacement
    defining_module = sys.modules.get(replacement.__module__)
    # A class stays in its defining module, where pickle looks up the type of its instances.
    if not is_class and getattr(defining_module, replacement.__qualname__, None) is original:
        vars(defining_module)[replacement.__qualname__] = replacement
    if find_imported(replacement.__module__, replacement.__qualname__) is not replacement:
        replacement.__module__ = module.__name__
        replacement.__qualname__ = name


def _wrap_class(original: type, interceptor: Interceptor) -> type:
    """Return a proxy for the class `original` whose instantiation calls `interceptor`.

    `isinstance` and `issubclass` treat the proxy as `original`. Subclasses of the proxy are
    ordinary subclasses of `original`, and are not intercepted.
    """
    metaclass: Any = type(original)

    class ProxyMetaclass(metaclass):  # type: ignore[misc]
        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:  # noqa: N805
            if cls is proxy:
                return interceptor(original, *args, **kwargs)
            return super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:  # noqa: N805
            if cls is proxy:
                return isinstance(instance, original)
            return bool(super().__instancecheck__(instance))

        def __subclasscheck__(cls, subclass: type) -> bool:  # noqa: N805
            if cls is proxy:
                return subclass is proxy or issubclass(subclass, original)
            return bool(super().__subclasscheck__(subclass))

        def __getattr__(cls, name: str) -> Any:  # noqa: N805
            return getattr(original, name)

    with suppress(ValueError):  # Many classes that are written in C have no signature.
        signature = inspect.signature(original)
        ProxyMetaclass.__signature__ = property(lambda cls: signature if cls is proxy else None)
    bases = (original,) if original.__flags__ & _SUBCLASSABLE_FLAG else ()
    namespace = {
        name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")
    }
    proxy: Any = ProxyMetaclass(original.__name__, bases, namespace)
    return proxy  # type: ignore[no-any-return]
