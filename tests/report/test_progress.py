"""Outside a terminal, the progress is at most one line a minute."""

from types import SimpleNamespace

from parity.report import progress


def test_log_gets_at_most_one_line_a_minute(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    with progress.open_progress_line(is_logged=True) as show_progress:
        for seconds in (1, 59, 61, 100, 121):
            clock.monotonic = seconds.__float__
            show_progress(f"second {seconds}")
    assert capsys.readouterr().err == "parity: second 61\nparity: second 121\n"
