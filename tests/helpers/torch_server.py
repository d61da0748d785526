"""The imports of the fork server for torch scripts. No other process imports this module."""

from tests.helpers.preloaded import preload_modules

preload_modules(
    "torch",
    "torch._dynamo",  # The constructor of each optimizer imports it.
    "requests",
    "parity.checks.scripts.script_check",
    "torch_side._checks.script",
    "tests.helpers.sandboxed",
)
