"""Render the functions that train, evaluate and run the converted models."""

from collections.abc import Sequence

import jinja2

from parity.conversion.plan import Plan
from parity.conversion.training.recipes import ArraySpec, format_activation

FUNCTION_NAMES = ("to_tensors", "load_batches", "run_epoch", "evaluate", "train", "predict")
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("parity.conversion"),
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_ENVIRONMENT.filters["literal"] = repr


def render_functions(plan: Plan, features: set[str]) -> str:
    """Return the functions for all recipes of `plan`, with the code for `features`."""
    shared = {
        "features": features,
        "roles": list(plan.roles.values()),
        "rate_key": "lr" if plan.trace.is_keras_2 else "learning_rate",
        "is_keras_2": plan.trace.is_keras_2,
        "has_weights": bool(features & {"sample_weight", "class_weight"}),
        "convert_arrays": _convert_arrays,
        "name_variables": _name_variables,
        "format_activation": format_activation,
    }
    parts = [
        _ENVIRONMENT.get_template(template).render(
            shared, recipe=recipe, suffix=f"_{index + 1}" * bool(index)
        )
        for template, recipes in (
            ("training.py.jinja", plan.recipes.recipes),
            ("prediction.py.jinja", plan.recipes.predictors),
        )
        for index, recipe in enumerate(recipes)
    ]
    return "\n".join(parts)


def _convert_arrays(variable: str, specs: Sequence[ArraySpec]) -> list[str]:
    """Return the call of `to_tensor` for each array in the argument `variable`."""
    calls = []
    for index, spec in enumerate(specs):
        array = f"{variable}[{index}]" if len(specs) > 1 else variable
        calls.append(
            f"to_tensor({array}, ndim={spec.rank}{', dtype=np.int64' * spec.holds_indices})"
        )
    return calls


def _name_variables(name: str, items: Sequence[object]) -> list[str]:
    return [f"{name}_{n}" for n in range(1, len(items) + 1)] if len(items) > 1 else [name]
