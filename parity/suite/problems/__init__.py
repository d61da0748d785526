"""The built-in problems, by name."""

import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

from parity.core.errors import InputError
from parity.core.files import FilePath
from parity.protocol.problem import Problem, check_seed
from parity.suite.problems import fashion, scripted, toys

_DEFAULT_BUILDERS: dict[str, Callable[[int | None], Problem]] = {
    "quadratic": toys.build_quadratic,
    "diverging": toys.build_diverging,
    "classifier": toys.build_classifier,
    "convnet": toys.build_convnet,
    "plateau": toys.build_plateau,
    "scripted": scripted.build_scripted,
    "scripted-sparse": scripted.build_scripted_sparse,
}
_OPTIONAL_BUILDERS: dict[str, Callable[[int | None, Path | None], Problem]] = {
    "fashion-mnist": fashion.build_baseline,
    "fashion-mnist-regularised": fashion.build_regularised,
}
DEFAULT_NAMES = tuple(_DEFAULT_BUILDERS)
NAMES = (*_DEFAULT_BUILDERS, *_OPTIONAL_BUILDERS)

Problems = str | Problem | Iterable[str | Problem] | None


def built_in(name: str, seed: int | None = None, data_dir: FilePath | None = None) -> Problem:
    """Return the built-in problem `name` of `parity run`.

    Args:
        name: the problem's name, such as "quadratic".
        seed: the random seed of the weights, the batch order and any generated data.
        data_dir: the directory of Fashion-MNIST's files.
    """
    if seed is not None:
        check_seed(seed)
    if name in _DEFAULT_BUILDERS:
        return _DEFAULT_BUILDERS[name](seed)
    if name in _OPTIONAL_BUILDERS:
        return _OPTIONAL_BUILDERS[name](seed, None if data_dir is None else Path(data_dir))
    raise InputError(f"Unknown problem {name!r}. Choose from {', '.join(NAMES)}.")


def resolve_problems(
    problems: Problems, seed: int | None, data_dir: FilePath | None
) -> dict[Problem, str | None]:
    """Map each problem to the command-line arguments that select it, or `None` if it is custom."""
    if problems is None:
        problems = DEFAULT_NAMES
    elif isinstance(problems, str) or not isinstance(problems, Iterable):
        problems = [problems]
    resolved: dict[Problem, str | None] = {}
    for requested in dict.fromkeys(problems):
        if not isinstance(requested, Problem):
            arguments = [requested] if seed is None else [requested, "--seed", str(seed)]
            if requested in _OPTIONAL_BUILDERS and data_dir is not None:
                arguments += ["--data-dir", str(data_dir)]
            problem = built_in(requested, seed, data_dir)
            resolved[problem] = shlex.join(arguments)
        elif seed is None:
            resolved[requested] = None
        else:
            raise InputError(f"seed={seed} applies only to built-in problems. Set Problem's seed.")
    if not resolved or len({problem.name for problem in resolved}) < len(resolved):
        names = [problem.name for problem in resolved]
        raise InputError(f"problems has the names {names}. Pass one or more, with unique names.")
    return resolved
