"""Serialize to strict JSON without loss: NaN and the infinities are written as strings."""

import json
import math
from collections.abc import Mapping
from typing import Any


def to_json(document: Mapping[str, Any]) -> str:
    return json.dumps(encode_non_finite(document), allow_nan=False)


def encode_non_finite(value: Any) -> Any:
    """Return `value` with NaN and infinities, at any depth, as "nan", "inf" and "-inf"."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: encode_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode_non_finite(item) for item in value]
    return value
