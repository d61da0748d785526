"""The default of the only time limit, which detects a script that hangs."""

DEFAULT_TIMEOUT_SECONDS = 120
"""The default time for which a script may be idle before `parity check` times out."""
