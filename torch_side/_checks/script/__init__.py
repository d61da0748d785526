"""The PyTorch side of `parity check`, which runs and traces the user's unmodified script."""

from torch_side._checks.script.entry import run_script
from torch_side._checks.trainer import get_versions

__all__ = ["get_versions", "run_script"]
