"""`parity run`: train the same problems in both frameworks and compare the results."""

from parity.suite.runner import run

__all__ = ["run"]
