"""The imports of the fork server for torch scripts that use other large libraries."""

from tests.helpers.preloaded import preload_modules

preload_modules(
    "tests.helpers.torch_server",
    "lightning",
    "sklearn.datasets",
    "sklearn.model_selection",
    "matplotlib.pyplot",
)
