"""A placeholder for the value of an expression that the sandbox blocked."""

from typing import Any, NoReturn

from parity.protocol.torch_records import SourceLocation

_CONVERSIONS = (
    "abs add array bool bytes contains eq float floordiv format fspath ge gt index int iter le len "
    "lt mod mul ne neg next pow radd repr rmul round rsub rtruediv str sub truediv"
)


class BlockedValueError(BaseException):
    """Raised when code converts a `BlockedValue`. Not caught by `except Exception`."""

    def __init__(self, origin: SourceLocation) -> None:
        super().__init__("it uses the result of a blocked operation")
        self.origin = origin


class BlockedValue:
    """A placeholder for a blocked result. Attribute access, indexing and calls return `self`.

    Any conversion raises `BlockedValueError`, so that the value cannot silently affect the script.
    """

    def __init__(self, origin: SourceLocation) -> None:
        self.__origin = origin

    def __getattr__(self, name: str) -> "BlockedValue":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def _return_self(self, *_: Any, **__: Any) -> "BlockedValue":
        return self

    def _raise_error(self, *_: Any, **__: Any) -> NoReturn:
        raise BlockedValueError(self.__origin)

    def __exit__(self, *_: object) -> None:
        pass

    __call__ = __enter__ = __getitem__ = _return_self


for _name in _CONVERSIONS.split():
    setattr(BlockedValue, f"__{_name}__", BlockedValue._raise_error)
