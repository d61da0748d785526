"""Check that PyTorch training stops at the same epoch and weights as Keras, or diagnose why not."""

import importlib
from typing import TYPE_CHECKING, Any

from parity.core.errors import InputError, MissingLibraryError, ParityError
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings, grid

if TYPE_CHECKING:
    from parity.checks import check, check_port, copy_weights, record_port, verify_port
    from parity.conformance import check_curve, check_stopper, parametrize_with_checks
    from parity.conversion import convert
    from parity.equivalents.layers.registration import register_layer
    from parity.protocol import layers
    from parity.protocol.problem import Problem
    from parity.replays import replay, replay_report
    from parity.suite import run
    from parity.suite.problems import built_in
    from parity.suite.recordings import compare_recordings, record, verify
    from parity.translation import translate

# These names are imported on first use, which keeps `import parity` fast.
_LAZY_EXPORTS = {
    "parity.conformance": ("check_curve", "check_stopper", "parametrize_with_checks"),
    "parity.equivalents.layers.registration": ("register_layer",),
    "parity.protocol.layers": ("layers",),
    "parity.protocol.problem": ("Problem",),
    "parity.suite.problems": ("built_in",),
    "parity.suite.recordings": ("compare_recordings", "record", "verify"),
    "parity.suite": ("run",),
    "parity.replays": ("replay", "replay_report"),
    "parity.checks": ("check", "check_port", "copy_weights", "record_port", "verify_port"),
    "parity.conversion": ("convert",),
    "parity.translation": ("translate",),
}

__all__ = [
    "InputError",
    "MissingLibraryError",
    "Outcome",
    "ParityError",
    "Problem",
    "Settings",
    "built_in",
    "check",
    "check_curve",
    "check_port",
    "check_stopper",
    "compare_recordings",
    "convert",
    "copy_weights",
    "grid",
    "layers",
    "parametrize_with_checks",
    "record",
    "record_port",
    "register_layer",
    "replay",
    "replay_report",
    "run",
    "translate",
    "verify",
    "verify_port",
]


def __getattr__(name: str) -> Any:
    for path, names in _LAZY_EXPORTS.items():
        if name in names:
            module = importlib.import_module(path)
            globals()[name] = module if path.endswith(f".{name}") else getattr(module, name)
            return globals()[name]
    raise AttributeError(f"module 'parity' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
