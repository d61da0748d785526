"""The decisions that hold for all files of a conversion."""

from collections.abc import Mapping

import libcst as cst

from parity.conversion.modules import list_imported_files
from parity.conversion.source import Source
from parity.conversion.training.holders import OptimizerHolders
from parity.conversion.training.recipes import Recipes
from parity.conversion.training.roles import Role
from parity.protocol.script_trace import ScriptTrace


class Plan:
    def __init__(
        self, trace: ScriptTrace, sources: Mapping[str, Source], reserved: Mapping[str, object]
    ) -> None:
        self.trace = trace
        self.sources = sources
        self.reserved = reserved
        """The global names of generated code."""
        self.converted_files = _find_converted_files(sources)
        self.holders = OptimizerHolders(list(sources.values()))
        self.recipes = Recipes(trace, sources, trace.passes_dicts)
        self.indexes_layers = any(map(_reads_layers, sources.values()))
        """Whether each Keras layer must be one item of its `nn.Sequential`."""
        self.keeps_initial_weights = False
        """Whether `init_like_keras` on a whole model would overwrite other initial weights."""
        self.features: set[str] = set()
        """The optional parts of the training loop that the script needs, such as `class_weight`."""
        self.roles: dict[str, Role] = {}
        self.path_arguments: set[cst.CSTNode] = set()
        """The expressions that name a file of weights."""


def _find_converted_files(sources: Mapping[str, Source]) -> set[str]:
    """Return the files that have Keras code, or that import a file which does."""

    def has_keras_code(source: Source) -> bool:
        owners = (node.value for node in source.find_all(cst.Attribute))
        return bool(source.keras_names) or any(
            source.has_kind(node, "model", "history") for node in owners
        )

    files = {path for path, source in sources.items() if has_keras_code(source)}
    imported = {path: list_imported_files(source) for path, source in sources.items()}
    while added := {path for path in sources if imported[path] & files} - files:
        files |= added
    return files


def _reads_layers(source: Source) -> bool:
    attributes = source.find_all(cst.Attribute)
    return any(
        node.attr.value == "layers" and source.has_kind(node.value, "model") for node in attributes
    )
