"""The lines of generated model code, before the unused size variables are removed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from parity.equivalents.sizes import Size


@dataclass
class SizeAssignment:
    """Assigns the sizes of a tensor to variables, where the control flow decides them."""

    sizes: dict[str, Size]


@dataclass
class Suite:
    header: str
    body: list["Line"]


Line = str | SizeAssignment | Suite


@dataclass
class Code:
    """The lines that construct the modules, and those that apply them in a `forward` method."""

    init: list[Line] = field(default_factory=list)
    forward: list[Line] = field(default_factory=list)


def find_used_names(lines: Sequence[Line]) -> set[str]:
    """Return the words in `lines`, and the variables of the size assignments that they need."""
    flat = list(_flatten_lines(lines))
    names = {word for line in flat if isinstance(line, str) for word in re.findall(r"\w+", line)}
    sizes = [
        item for line in flat if isinstance(line, SizeAssignment) for item in line.sizes.items()
    ]
    while needed := set().union(*(size.variables for name, size in sizes if name in names)) - names:
        names |= needed
    return names


def render_lines(lines: Sequence[Line], used_names: set[str], indent: str = "") -> list[str]:
    """Return the logical lines. Only their first physical lines are indented."""
    rendered = []
    for line in lines:
        if isinstance(line, Suite):
            body = render_lines(line.body, used_names, f"{indent}    ")
            if not all(text.lstrip().startswith("#") for text in body):
                rendered += [indent + line.header, *body]
            elif line.header != "else:":
                rendered += [indent + line.header, *body, f"{indent}    pass"]
        elif isinstance(line, str):
            rendered.append(indent + line)
        elif sizes := _select_sizes(line, used_names):
            rendered.append(f"{indent}{', '.join(sizes)} = {', '.join(sizes.values())}")
    return rendered


def _select_sizes(line: SizeAssignment, used_names: set[str]) -> dict[str, str]:
    codes = {name: str(size) for name, size in line.sizes.items() if name in used_names}
    return {name: code for name, code in codes.items() if name != code}


def _flatten_lines(lines: Sequence[Line]) -> Iterator[Line]:
    for line in lines:
        if isinstance(line, Suite):
            yield line.header
            yield from _flatten_lines(line.body)
        else:
            yield line


def has_content(lines: Sequence[Line]) -> bool:
    return any(not isinstance(line, SizeAssignment) or line.sizes for line in lines)


def format_class(
    name: str, parameters: Sequence[str], inputs: Sequence[str], code: Code, docstring: str = ""
) -> str:
    """Return a module class whose `__init__` takes `parameters`, and whose `forward` `inputs`."""
    init = Suite(
        f"def __init__({', '.join(['self', *parameters])}):", ["super().__init__()", *code.init]
    )
    forward = Suite(f"def forward({', '.join(['self', *inputs])}):", code.forward)
    body = Suite(f"class {name}(nn.Module):", [*[docstring] * bool(docstring), init, forward])
    return "\n".join(render_lines([body], find_used_names(code.init)))
