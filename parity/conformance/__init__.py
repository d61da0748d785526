"""`parity.check_stopper`: test a user's early-stopping loop against Keras's rule."""

from parity.conformance.api import check_curve, check_stopper
from parity.conformance.parametrize import parametrize_with_checks

__all__ = ["check_curve", "check_stopper", "parametrize_with_checks"]
