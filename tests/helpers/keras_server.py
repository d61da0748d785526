"""The imports of the fork server for Keras scripts. No other process imports this module."""

from tests.helpers.preloaded import preload_modules

preload_modules("tensorflow", "keras", "keras_side.scripts")
