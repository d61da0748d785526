"""`parity.check` and `parity.check_port`: diagnose why a PyTorch port trains unlike Keras."""

from parity.checks.api import check_port, record_port, verify_port
from parity.checks.copying import copy_weights
from parity.checks.scripts.api import check

__all__ = ["check", "check_port", "copy_weights", "record_port", "verify_port"]
