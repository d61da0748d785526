"""Run a notebook's shell commands, except its package managers."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

_PACKAGE_MANAGER = re.compile(
    r"""
    (?P<separator> (?:^|[;&|({\n]) \s* (?:(?:if|then|else|do|time)\s+)* )
    (?: (?:sudo|env|xargs|-\S+|\w+=\S*) [ \t]+ )*
    (?: \S*python[\d.]*["']? [ \t]+ -m [ \t]* | [\w.~/-]*/ )?
    (?: pip[\d.]* | pipx | uv | poetry | conda | mamba | micromamba
      | apt | apt-get | add-apt-repository | dpkg | yum | dnf | brew )
    (?= [ \t] ) (?! [ \t]+ run\b )
    """,
    re.VERBOSE,
)
_FIELD = re.compile(
    r"""
    (?P<escape> \{\{ | \}\} | \$\$(?=\w) )
    | \{ (?P<expression> [^{}]* ) \}
    | \$ (?P<name> [\w.]+ ) (?= (?:[^']*'[^']*')* [^']* $ )  # Not within single quotes.
    """,
    re.VERBOSE,
)


class OutputLines(list[str]):
    """The result of `lines = !command`, with the attributes of IPython's `SList`."""

    @property
    def n(self) -> str:
        return "\n".join(self)

    @property
    def s(self) -> str:
        return " ".join(self)


def expand_variables(text: str, namespace: Mapping[str, Any]) -> str:
    """Substitute `{expression}` and `$name` in `text`. Like IPython, keep `text` if one fails."""

    def substitute(match: re.Match[str]) -> str:
        if match["escape"]:
            return match["escape"][0]
        return str(eval(match["name"] or match["expression"], dict(namespace)))

    try:
        return _FIELD.sub(substitute, text)
    except Exception:
        return text


def disable_package_managers(command: str) -> str:
    """Replace each package manager that `command` starts with the program `true`."""
    return _PACKAGE_MANAGER.sub(r"\g<separator>true", command)


def run_command(command: str, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run `command` in a shell. `options` are those of `subprocess.run`."""
    command = disable_package_managers(command)
    if re.fullmatch(r"\s*true\b[^;&|\n]*\s*", command) and ">" not in command:
        return subprocess.CompletedProcess(command, 0, "")  # A sandbox may allow no program.
    shell = shutil.which("bash")
    return subprocess.run(command, shell=True, executable=shell, errors="replace", **options)
