"""Convert the user's own callback class, if it has only hooks that the generated loop calls."""

import libcst as cst

from parity.conversion import syntax
from parity.conversion.rewriter import Rewriter
from parity.conversion.syntax import Statement
from parity.core.errors import UnconvertibleError

_HOOKS = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end")


def convert_callback_class(rewriter: Rewriter, statement: Statement) -> str | None:
    if not isinstance(statement, cst.ClassDef):
        return None
    if [rewriter.source.get_api(base.value) for base in statement.bases] != ["callbacks.Callback"]:
        return None
    methods = (
        item for item in syntax.get_body(statement.body) if isinstance(item, cst.FunctionDef)
    )
    for name in (method.name.value for method in methods):
        if name.startswith(("on_", "set_")) and name not in _HOOKS:
            raise UnconvertibleError(f"the port's loop has no hook {name}")
    rewriter.edits[statement.bases[0].value] = "Hooks"
    return None


def convert_stop_request(rewriter: Rewriter, statement: Statement) -> str | None:
    """Convert `self.model.stop_training = ...` to a flag of the callback."""
    target, value = syntax.split_assignment(statement) or ("", None)
    if value is None or target != "self.model.stop_training":
        return None
    return f"self.stop_training = {rewriter.get_code(value)}"
