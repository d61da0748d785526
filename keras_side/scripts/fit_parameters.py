"""Account for every parameter of `fit`, in Keras 3 and in Keras 2.

A non-default value of a parameter that is in none of these sets makes the check inconclusive.
"""

import inspect
from collections.abc import Iterator

HONOURED = frozenset({
    "self", "x", "y", "sample_weight", "class_weight", "batch_size", "epochs", "steps_per_epoch",
    "shuffle", "callbacks", "validation_data", "validation_split", "validation_steps",
    "validation_batch_size", "validation_freq", "initial_epoch",
})  # fmt: skip
IRRELEVANT = frozenset({"verbose", "max_queue_size"})
"""The parameters of `fit` that do not affect the result of the training."""
GENERATOR_ONLY = frozenset({"workers", "use_multiprocessing"})
"""The parameters of `fit` that are unsupported only with a generator: they alter its batches."""


def find_unsupported_arguments(call: inspect.BoundArguments) -> Iterator[str]:
    """Yield the name of each non-default argument of `call` that the check cannot reproduce."""
    supported = HONOURED | IRRELEVANT
    if not any(isinstance(call.arguments[name], Iterator) for name in ("x", "validation_data")):
        supported |= GENERATOR_ONLY
    for name, parameter in call.signature.parameters.items():
        value = call.arguments[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from (keyword for keyword in value if keyword not in supported)
        elif name not in supported and not _is_default(value, parameter):
            yield name


def _is_default(value: object, parameter: inspect.Parameter) -> bool:
    default = () if parameter.kind is parameter.VAR_POSITIONAL else parameter.default
    return value is default or (isinstance(value, int | float | str) and value == default)
