"""Run both scripts on synthetic curves, to compare their monitors, schedules and stoppers."""
