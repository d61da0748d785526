"""Report the differing fields when `assert outcome == outcome` fails. Imports no framework."""

from parity.stopping.outcome import Outcome


def pytest_assertrepr_compare(op: str, left: object, right: object) -> list[str] | None:
    if op != "==" or not (isinstance(left, Outcome) and isinstance(right, Outcome)):
        return None
    fields = [name for name in left.as_dict() if name != "kept_logs"]
    differing = [name for name in fields if getattr(left, name) != getattr(right, name)]
    return [
        f"the outcomes differ in {', '.join(differing)}",
        f"left:  {left}",
        f"right: {right}",
        *(f"{name}: {getattr(left, name)!r} != {getattr(right, name)!r}" for name in differing),
    ]
