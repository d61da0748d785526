"""Keep the names in generated code apart from the user's.

Generated code is written with its preferred names, such as `nn` and `train`. While a file is
converted, a variable of the user's with such a name carries a marker. At the end the marker is
removed, and the generated name gives way.
"""

import itertools
import keyword
import re
from collections.abc import Collection, Iterator, Mapping

import libcst as cst

from parity.conversion.syntax import Node, walk

_MARKER = "\N{LATIN LETTER RETROFLEX CLICK}"
_FILLER_WORDS = ("build", "create", "make", "get", "define", "self")
_ALTERNATIVES = {
    "train": "train_model",
    "evaluate": "evaluate_model",
    "predict": "run_prediction",
    "optimizer": "torch_optimizer",
    "F": "functional",
    "DEVICE": "TORCH_DEVICE",
}


def add_marker(name: str) -> str:
    return name + _MARKER


def remove_markers(text: str) -> str:
    return text.replace(_MARKER, "")


def choose_name(preferred: str, taken: Collection[str]) -> str:
    """Return `preferred`, or a variant of it that is not in `taken`."""
    numbered = (f"{preferred}_{number}" for number in itertools.count(2))
    candidates = itertools.chain([preferred, _ALTERNATIVES.get(preferred, preferred)], numbered)
    return next(name for name in candidates if name not in taken and not keyword.iskeyword(name))


def to_identifier(text: str) -> str:
    return re.sub(r"\W+", "_", remove_markers(text), flags=re.ASCII).strip("_")


def to_class_name(name: str) -> str:
    """Return the name of the module class for a function or variable, such as `build_encoder`."""
    words = (word for word in to_identifier(name).split("_") if word not in _FILLER_WORDS)
    title = "".join(word[:1].upper() + word[1:] for word in words)
    return title if title[:1].isalpha() and title != "Model" else "Net"


def iterate_variables(root: cst.CSTNode) -> Iterator[cst.Name]:
    """Yield the `Name`s under `root`, except attributes, keywords and imported modules."""
    excluded: set[cst.CSTNode | None] = set()
    for node in walk(root):
        if isinstance(node, cst.Attribute):
            excluded.add(node.attr)
        elif isinstance(node, cst.Arg):
            excluded.add(node.keyword)
        elif isinstance(node, cst.ImportFrom) and node.module:
            excluded.update(walk(node.module))
        elif isinstance(node, cst.Name) and node not in excluded:
            yield node


def rename_variables(root: Node, new_names: Mapping[str, str]) -> Node:
    variables = set(iterate_variables(root))

    class Renamer(cst.CSTTransformer):
        def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.Name:  # noqa: N802
            name = new_names.get(original_node.value) if original_node in variables else None
            return updated_node.with_changes(value=name) if name else updated_node

    return cst.ensure_type(root.visit(Renamer()), type(root)) if new_names else root
