import pytest


def mark_slow(values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def mark_repeated_kinds_slow(cases, get_kind):
    """Return `cases` (id to arguments) as parameters. Mark all but the first of a kind as slow."""
    seen_kinds = set()
    parameters = []
    for name, arguments in cases.items():
        marks = pytest.mark.slow if get_kind(*arguments) in seen_kinds else ()
        seen_kinds.add(get_kind(*arguments))
        parameters.append(pytest.param(*arguments, id=name, marks=marks))
    return parameters
