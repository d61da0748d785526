"""The template terms of one torch script, with its own variable names."""

import ast

from parity.checks.findings import SCRIPT_TERMS, Terms
from parity.protocol.scripts import ScriptLocations
from parity.protocol.torch_records import SourceLocation
from parity.runner.script import parse_user_file

_LIGHTNING_TERMS = {
    "train_step": "training_step",
    "Train_step": "training_step",
    "validate": "validation_step",
    "Validate": "validation_step",
    "scheduler": "self.plateau",
}
_SKORCH_TERMS = {"model": "self", "optimizer_prefix": "optimizer__"}
"""No variable holds a module that skorch builds, so its fixes go into the module's `__init__`."""


def build_terms(records: ScriptLocations) -> Terms:
    names = records.names
    construction = _find_statement(records.locations.get("optimizer"), names.optimizer_class)
    optimizer = _get_target(construction) or names.step_optimizer or SCRIPT_TERMS["optimizer"]
    is_returned = isinstance(construction, ast.Return)
    found = {
        "model": names.model or names.step_model,
        "optimized_model": names.optimized_model or names.step_model,
        "step_model": names.step_model or names.model,
        "optimizer": optimizer,
        "step_optimizer": names.step_optimizer or optimizer,
        "optimizer_assignment": "return" if is_returned else f"{optimizer} =",
        "scheduler": _get_target(_find_statement(records.locations.get("scheduler"), "")),
    }
    defaults = SCRIPT_TERMS | _SKORCH_TERMS if names.trainer == "skorch" else SCRIPT_TERMS
    terms = defaults | {term: name for term, name in found.items() if name}
    is_lightning = names.trainer in ("lightning", "pytorch_lightning")
    return terms | _LIGHTNING_TERMS if is_lightning else terms


def _find_statement(location: SourceLocation | None, callee_suffix: str) -> ast.stmt | None:
    """Return the statement that assigns or returns the result of a call at `location`."""
    if location is None or location.file is None:
        return None
    for node in ast.walk(parse_user_file(location.file)):
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.Return):
            continue
        if not isinstance(call := node.value, ast.Call) or call.lineno != location.line:
            continue
        if ast.unparse(call.func).endswith(callee_suffix):
            return node
    return None


def _get_target(statement: ast.stmt | None) -> str | None:
    match statement:
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target):
            return ast.unparse(target)
    return None
