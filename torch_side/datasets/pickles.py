"""A parser for pickled lists, dicts and NumPy arrays that treats the pickle as data.

Nothing that a pickle names is imported or called. A name only selects a decoder in this module.
"""

import bisect
import io
import pickletools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_WINDOW_SIZE = 2**16
_INTEGER_SIZES = np.zeros(256, np.uint8)
_INTEGER_SIZES[list(b"KMJ")] = 2, 3, 5
"""By opcode, the size of BININT1, BININT2 and BININT with their arguments, and otherwise 0."""
_LITERALS = re.compile(r"(SHORT_)?BIN(STRING|BYTES|UNICODE)8?|BYTEARRAY8|BINFLOAT|LONG1|INT")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERAND_COUNTS = {"APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass
class _Instance:
    """An array or dtype whose `value` is set by a later BUILD opcode."""

    type_code: str | None = None
    value: Any = None


class _IntegerWindow:
    """The integers in a window of a pickle, decoded at once. IMDB has 12 million of them.

    Each byte that equals an integer opcode is decoded as one, although some are part of an
    argument. A run ends wherever an integer is not directly followed by the next candidate, so a
    run that starts at a real opcode has only real opcodes.
    """

    def __init__(self, data: bytes, start: int) -> None:
        self.end = min(start + _WINDOW_SIZE, len(data))
        content = data[start : self.end + 4].ljust(self.end - start + 4, b"\0")
        sizes = _INTEGER_SIZES.take(np.frombuffer(content, np.uint8)[:-4])
        offsets = np.flatnonzero(sizes != 0)
        sizes = sizes[offsets]
        arguments = np.ndarray(len(content) - 4, "<i4", content, offset=1, strides=(1,))[offsets]
        masks = np.array([0, 0, 0xFF, 0xFFFF, 0, -1], np.int32).take(sizes)
        self._values: list[int] = (arguments & masks).tolist()
        self._offsets = offsets + start
        ends = self._offsets + sizes
        last_indices = np.flatnonzero(ends != np.append(self._offsets[1:], -1))
        self._run_stops: list[int] = (last_indices + 1).tolist()
        self._run_ends: list[int] = ends[last_indices].tolist()

    def read_run(self, offset: int) -> tuple[list[int], int]:
        """Return the consecutive integers from the opcode at `offset`, and their end offset."""
        index = int(self._offsets.searchsorted(offset))
        run_index = bisect.bisect(self._run_stops, index)
        return self._values[index : self._run_stops[run_index]], self._run_ends[run_index]


def parse_pickle(data: bytes) -> Any:
    """Return the value in `data`, a pickle of protocol 2 to 5. Python 2 strings become `str`."""
    stream = io.BytesIO(data)
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    window = _IntegerWindow(data, 0)
    opcodes: Iterator[tuple[pickletools.OpcodeInfo, Any, Any]] = pickletools.genops(stream)
    for opcode, argument, offset in opcodes:
        match name := opcode.name:
            case "BININT1" | "BININT2" | "BININT":
                if offset >= window.end:
                    window = _IntegerWindow(data, offset)
                integers, end = window.read_run(offset)
                stack += integers
                stream.seek(end)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                value = memo[argument]
                stack.append(value.value if isinstance(value, _Instance) else value)
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "APPENDS" | "SETITEMS" | "TUPLE":
                items, stack = stack, outer_stacks.pop()
                _store_items(name, items, stack)
            case "APPEND" | "SETITEM" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                count = _OPERAND_COUNTS[name]
                items, stack[-count:] = stack[-count:], []
                _store_items(name, items, stack)
            case "GLOBAL":
                stack.append(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                stack[-2:] = [".".join(stack[-2:])]
            case "REDUCE":
                stack[-2:] = [_decode_call(*stack[-2:])]
            case "BUILD":
                stack[-2:] = [_decode_state(*stack[-2:])]
            case "PROTO" | "FRAME" | "READONLY_BUFFER" | "STOP":
                pass
            case _ if name in _CONSTANTS or _LITERALS.fullmatch(name):
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise ValueError(f"the pickle has the unsupported opcode {name} at byte {offset}")
    return stack.pop()


def _store_items(opcode_name: str, items: list[Any], stack: list[Any]) -> None:
    """Add `items` to the list or dict on top of `stack`, or push them as a tuple."""
    if opcode_name.startswith("APPEND"):
        stack[-1].extend(items)
    elif opcode_name.startswith("SETITEM"):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        stack.append(tuple(items))


def _decode_call(name: str, arguments: tuple[Any, ...]) -> Any:
    """Return the value that a call of `name` represents, without calling it."""
    match name.replace("numpy._core.", "numpy.core."), arguments:
        case "numpy.core.multiarray._reconstruct", ("numpy.ndarray", _, _):
            return _Instance()
        case "numpy.dtype", (str(type_code), _, _) if re.fullmatch(r"[biufOSU]\d+", type_code):
            return _Instance(type_code)
        case "numpy.core.multiarray.scalar", (dtype, content):
            return _decode_array(content, dtype, (), "C").item()
        case "numpy.core.numeric._frombuffer", (content, dtype, shape, order):
            return _decode_array(content, dtype, shape, order)
        case "_codecs.encode", (str(text), "latin1"):  # Python 3's bytes in protocol 2.
            return text.encode("latin-1")
        case "__builtin__.bytes", ():
            return b""
    raise ValueError(f"the pickle has an unsupported call of {name!r}")


def _decode_state(instance: _Instance, state: tuple[Any, ...]) -> Any:
    if instance.type_code is None:
        _, shape, dtype, is_fortran, content = state
        # An array of objects is listed in C order, whatever its layout.
        order = "F" if is_fortran and not dtype.hasobject else "C"
        instance.value = _decode_array(content, dtype, shape, order)
    else:
        type_code = "O" if instance.type_code.startswith("O") else instance.type_code
        instance.value = np.dtype(type_code).newbyteorder(state[1])
    return instance.value


def _decode_array(content: Any, dtype: np.dtype[Any], shape: Any, order: Any) -> NDArray[Any]:
    if dtype.hasobject:
        return np.fromiter(content, object, len(content)).reshape(shape)
    buffer = content.encode("latin-1") if isinstance(content, str) else content
    return np.frombuffer(buffer, dtype).reshape(shape, order=order).copy()
