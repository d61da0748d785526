"""Convert the statements that build Sequential and Functional models."""

from parity.conversion.models.functional import convert_functional_models
from parity.conversion.models.sequential import convert_sequential_models
from parity.conversion.rewriter import Rewriter


def convert_models(rewriter: Rewriter) -> None:
    """Plan the edits for all models that `rewriter.source` builds."""
    convert_sequential_models(rewriter)
    convert_functional_models(rewriter)
