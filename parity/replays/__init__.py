"""`parity replay`: apply early stopping settings, releases or libraries to a training log."""

from parity.replays.api import replay, replay_report

__all__ = ["replay", "replay_report"]
