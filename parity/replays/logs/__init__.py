"""Parse training logs and extract the curve of the monitored metric."""

from parity.replays.logs.curve import Curve, find_curve
from parity.replays.logs.sources import read_log

__all__ = ["Curve", "find_curve", "read_log"]
