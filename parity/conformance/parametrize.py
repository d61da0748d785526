"""Expose the checks of `check_stopper` as pytest parameters."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from parity.conformance.api import check_stopper, validate_arguments
from parity.conformance.cases import select_checks
from parity.conformance.checker import Loop
from parity.core.errors import InputError
from parity.stopping.settings import DEFAULTS


def parametrize_with_checks(
    loops: Loop | Iterable[Loop], supports: Iterable[str] | None = None, *, like: str | None = None
) -> Any:
    """Make one pytest case for each of `check_stopper`'s checks, for each loop.

        @parity.parametrize_with_checks([my_loop], supports=["patience"])
        def test_stopper(loop, check):
            check(loop)

    A fault fails only the first check that detects it.

    Args:
        loops: one or several, as `check_stopper` takes them.
        supports: the settings that they must implement; by default, those that each reads.
        like: the release or library to match.
    """
    import pytest

    loop_list = [loops] if callable(loops) else list(loops)
    if not loop_list:
        raise InputError("loops is empty. Pass at least one loop function.")
    for loop in loop_list:
        supports = validate_arguments(loop, supports, like)
    get_report = functools.cache(lambda loop: check_stopper(loop, supports, like=like))

    def make_check(name: str) -> Callable[[Loop], None]:
        def run_check(loop: Loop) -> None:
            __tracebackhide__ = True
            report = get_report(loop)
            # A state leak skips all other checks, so it must fail each of them.
            findings = [finding for finding in report.findings if finding.stage in (name, "reuse")]
            replace(report, findings=findings).assert_passed()

        return run_check

    checks = select_checks(DEFAULTS if supports is None else list(supports))
    parameters = []
    for loop in loop_list:
        loop_name = getattr(loop, "__name__", "loop")
        for name in checks:
            parameters.append(pytest.param(loop, make_check(name), id=f"{loop_name}-{name}"))
    return pytest.mark.parametrize(("loop", "check"), parameters)
