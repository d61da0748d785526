"""Convert the files of a traced script: source in, source out."""

from collections.abc import Mapping
from typing import NamedTuple

import libcst as cst

from parity.conversion import functions, imports, operations, prelude, rejection
from parity.conversion.models import convert_models
from parity.conversion.plan import Plan
from parity.conversion.rewriter import ExpressionHandler, Rewriter, StatementHandler
from parity.conversion.source import Source
from parity.conversion.training import (
    callbacks,
    files,
    hooks,
    loaders,
    methods,
    optimizers,
    tf_data,
)
from parity.protocol.script_trace import ScriptTrace

_STATEMENT_HANDLERS: tuple[StatementHandler, ...] = (
    imports.convert_import,
    functions.remove_setting,
    optimizers.remove_objective_variable,
    optimizers.convert_compile,
    callbacks.convert_callback_update,
    hooks.convert_callback_class,
    hooks.convert_stop_request,
    methods.convert_model_statement,
    loaders.remove_generator_fit,
)
_EXPRESSION_HANDLERS: tuple[ExpressionHandler, ...] = (
    methods.convert_model_method,
    methods.convert_model_attribute,
    loaders.convert_iteration,
    loaders.convert_loader,
    tf_data.convert_dataset,
    optimizers.convert_optimizer,
    optimizers.convert_objective,
    callbacks.convert_callback,
    callbacks.convert_callback_list,
    callbacks.convert_callback_attribute,
    files.convert_file_function,
    files.convert_file_name,
    functions.convert_function,
    operations.convert_operation,
    rejection.reject_keras_code,
)


class Unconverted(NamedTuple):
    """A statement of the original that the port has only as a comment."""

    file: str
    line: int
    reason: str
    cell: int | None = None


class Conversion(NamedTuple):
    modules: dict[str, cst.Module]
    """The converted code of the main file, and of each other file that has Keras code."""
    unconverted: list[Unconverted]


def convert_sources(codes: Mapping[str, str | bytes], trace: ScriptTrace) -> Conversion:
    """Convert `codes`, the content of each file in `trace`, starting with the main one."""
    reserved = prelude.list_reserved_names()
    sources = {path: Source(path, code, trace, reserved) for path, code in codes.items()}
    plan = Plan(trace, sources, reserved)
    rewriters = {
        path: Rewriter(source, plan, _STATEMENT_HANDLERS, _EXPRESSION_HANDLERS)
        for index, (path, source) in enumerate(sources.items())
        if not index or path in plan.converted_files
    }
    for rewriter in rewriters.values():
        convert_models(rewriter)
    for rewriter in rewriters.values() if plan.keeps_initial_weights else ():
        rewriter.reset()  # The earlier models would initialize all their layers.
        convert_models(rewriter)
    modules = {path: rewriter.rewrite_module() for path, rewriter in rewriters.items()}
    features = plan.features | prelude.find_features(modules.values())
    unconverted = {
        Unconverted(path, rewriter.source.get_site(node).line, reason)
        for path, rewriter in rewriters.items()
        for node, reason in rewriter.unconverted.items()
    }
    return Conversion(
        {path: prelude.add_prelude(rewriters[path], modules[path], features) for path in modules},
        sorted(unconverted, key=lambda item: item[:3]),
    )
