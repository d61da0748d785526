"""`Size`: the length of a tensor's axis, as a Python expression over the user's variables."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from parity.core.errors import UnconvertibleError

_UNKNOWN_TERM = "?"
_PRIMARY_NODES = ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant, ast.List


@dataclass(frozen=True)
class Size:
    """A sum of integer multiples of expressions, plus `constant`."""

    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()
    source: str = field(default="", compare=False)
    """The user's own spelling of the expression."""

    @staticmethod
    def parse(code: str, bindings: "Mapping[str, Size] | None" = None) -> "Size":
        """Return the size that `code` computes, with `bindings` in place of those variables."""
        size = _evaluate_node(_parse_expression(code), bindings or {})
        return size if bindings else Size(size.constant, size.terms, code)

    @staticmethod
    def from_live(length: int | None) -> "Size":
        return UNKNOWN if length is None else Size(length)

    @property
    def is_known(self) -> bool:
        return all(term != _UNKNOWN_TERM for term, _ in self.terms)

    @property
    def variables(self) -> set[str]:
        return list_variables(str(self)) if self.is_known else set()

    def is_arithmetic_over(self, names: Collection[str]) -> bool:
        """Return whether `parse` can substitute `names`, and the size has no other variable."""
        code = str(self) if self.is_known else ""
        return self.variables <= {*names} and not re.search(
            r"[.,\[%]|\w\(|\*\*| if |[^/]/[^/]", code
        )

    def __add__(self, other: "Size | int") -> "Size":
        other = _as_size(other)
        if not (self.is_known and other.is_known):
            return UNKNOWN
        factors = Counter(dict(self.terms))
        factors.update(dict(other.terms))
        terms = tuple((term, factor) for term, factor in factors.items() if factor)
        return Size(self.constant + other.constant, terms)

    def __sub__(self, other: "Size | int") -> "Size":
        return self + _as_size(other) * -1

    def __mul__(self, other: "Size | int") -> "Size":
        other = _as_size(other)
        if self.terms and other.terms:
            return compute_product([self, other])
        size, factor = (other, self.constant) if other.terms else (self, other.constant)
        terms = tuple((term, count * factor) for term, count in size.terms if factor)
        return Size(size.constant * factor, terms)

    def __floordiv__(self, other: "Size | int") -> "Size":
        other = _as_size(other)
        if not (self.is_known and other.is_known):
            return UNKNOWN
        divisor = other.constant
        if not other.terms and not any(factor % divisor for _, factor in self.terms):
            terms = tuple((term, factor // divisor) for term, factor in self.terms)
            return Size(self.constant // divisor, terms)
        return _create_term(f"{parenthesize(str(self))} // {parenthesize(str(other))}")

    def __str__(self) -> str:
        if not self.is_known:
            raise UnconvertibleError("it needs the length of an axis that varies")
        if self.source or not self.terms:
            return self.source or str(self.constant)
        parts = [
            ("-" if factor < 0 else "+", _format_term(term, abs(factor)))
            for term, factor in self.terms
        ]
        if self.constant:
            parts.append(("-" if self.constant < 0 else "+", str(abs(self.constant))))
        code = " ".join(f"{sign} {part}" for sign, part in parts)
        return code.removeprefix("+ ") if parts[0][0] == "+" else f"0 {code}"


UNKNOWN = Size(0, ((_UNKNOWN_TERM, 1),))


def compute_product(sizes: Iterable[Size]) -> Size:
    """Return the product of `sizes`, with its factors spelled out, as in `7 * 7 * 64`."""
    factors = [size for size in sizes if size != Size(1)]
    if not all(size.is_known for size in factors):
        return UNKNOWN
    if len(factors) < 2:
        return factors[0] if factors else Size(1)
    code = " * ".join(parenthesize(str(size)) for size in factors)
    if any(size.terms for size in factors):
        return _create_term(code)
    return Size(Size.parse(code).constant, source=code)


def format_sizes(sizes: Iterable[Size]) -> str:
    codes = list(map(str, sizes))
    return f"({', '.join(codes)}{',' * (len(codes) == 1)})"


def parenthesize(code: str) -> str:
    """Return `code` in a form that any operator can take as its operand."""
    node = _parse_expression(code)
    is_primary = isinstance(node, _PRIMARY_NODES) and "\n" not in code
    return code if is_primary else f"({code})"


def list_variables(code: str) -> set[str]:
    """Return the names that the expression `code` reads."""
    nodes = list(ast.walk(_parse_expression(code)))
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return {node.id for node in names} - parameters - bound


def _parse_expression(code: str) -> ast.expr:
    return ast.parse(f"({code}\n)", mode="eval").body


def _as_size(value: Size | int) -> Size:
    return value if isinstance(value, Size) else Size(value)


def _create_term(code: str) -> Size:
    return Size(0, ((code, 1),))


def _format_term(term: str, factor: int) -> str:
    return term if factor == 1 else f"{factor} * {parenthesize(term)}"


def _evaluate_node(node: ast.expr, bindings: Mapping[str, Size]) -> Size:
    match node:
        case ast.Constant(int(value)):
            return Size(value)
        case ast.UnaryOp(ast.USub(), operand):
            return _evaluate_node(operand, bindings) * -1
        case ast.Name(name) if name in bindings:
            return bindings[name]
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv() as kind, right):
            a, b = _evaluate_node(left, bindings), _evaluate_node(right, bindings)
            if isinstance(kind, ast.Add | ast.Sub):
                return a + b if isinstance(kind, ast.Add) else a - b
            return a * b if isinstance(kind, ast.Mult) else a // b
    if any(isinstance(item, ast.Name) and item.id in bindings for item in ast.walk(node)):
        raise UnconvertibleError(f"it cannot substitute the variables in {ast.unparse(node)}")
    return _create_term(parenthesize(ast.unparse(node)))
