"""The PyTorch side of the port check, which runs and traces the user's unmodified code."""

from torch_side._checks.port.port import open_port
from torch_side._checks.port.state import preserve_random_state
from torch_side._checks.trainer import get_versions

__all__ = ["get_versions", "open_port", "preserve_random_state"]
