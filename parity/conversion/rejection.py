"""Reject the Keras code that no handler has converted."""

from typing import get_args

import libcst as cst

from parity.conversion import syntax
from parity.conversion.rewriter import Rewriter
from parity.conversion.source import Source
from parity.conversion.syntax import get_text
from parity.core.errors import UnconvertibleError
from parity.equivalents.observed import ObjectKind

_PORTED_CLASSES = ("keras.Tokenizer", "user.")
"""The prefixes of the classes whose objects have the same attributes in the port."""
_SAFE_LIBRARIES = ("builtins", "pickle", "_pickle", "joblib", "copy", "functools", "IPython")
"""The packages whose functions take a torch model as they take a Keras model."""
_BINDING_NODES = cst.AssignTarget, cst.Param, cst.For, cst.FunctionDef, cst.Element


def reject_keras_code(rewriter: Rewriter, node: cst.BaseExpression) -> None:
    """Raise if `node` itself needs Keras."""
    source = rewriter.source
    if _is_keras_attribute(source, node) or _is_keras_name(source, node):
        raise UnconvertibleError(f"{get_text(node)} has no converter")
    if not isinstance(node, cst.Call):
        return
    function = source.get_value(node.func)
    has_model = any(source.has_kind(argument.value, "model") for argument in node.args)
    if function.kind == "layer":
        raise UnconvertibleError("it calls a layer outside of a model that could be converted")
    if function.kind == "library" and has_model and function.name not in _SAFE_LIBRARIES:
        raise UnconvertibleError(f"it passes a Keras model to {function.name}")


def _is_keras_attribute(source: Source, node: cst.BaseExpression) -> bool:
    if not isinstance(node, cst.Attribute):
        return False
    owner = source.get_value(node.value)
    return owner.kind in get_args(ObjectKind) and not owner.name.startswith(_PORTED_CLASSES)


def _is_keras_name(source: Source, node: cst.BaseExpression) -> bool:
    """Return whether `node` is a name that a removed import bound, or an attribute of one."""
    while isinstance(node, cst.Attribute):
        node = node.value
    if not isinstance(node, cst.Name) or node.value not in source.keras_names:
        return False
    if node not in source.find_references(node.value):
        return False
    if source.has_run(node):
        return source.has_kind(node, "module", "api")
    return not isinstance(source.parents[node], _BINDING_NODES) and not _is_local(source, node)


def _is_local(source: Source, name: cst.Name) -> bool:
    """Return whether the enclosing function assigns `name` other than by an import."""
    scope = source.get_scope(name)
    if not isinstance(scope, cst.FunctionDef):
        return False
    imports = (item for item in syntax.walk(scope) if isinstance(item, cst.Import | cst.ImportFrom))
    imported = (syntax.list_bound_names(get_text(item)) for item in imports)
    return name.value in syntax.list_local_names(scope).difference(*imported)
