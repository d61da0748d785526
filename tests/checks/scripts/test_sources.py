"""Resolving module names, and the commands that error messages suggest."""

import sys
from pathlib import Path

import pytest

from parity import InputError
from parity.checks.scripts.commands import CheckCommand
from parity.checks.scripts.sources import resolve_script
from parity.core.deadline import DEFAULT_TIMEOUT_SECONDS
from parity.protocol.scripts import Request


@pytest.fixture(autouse=True)
def package(project_directory, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    Path("src/shop/models").mkdir(parents=True)
    for name in ("src/shop/__init__.py", "src/shop/models/__init__.py", "original.py"):
        Path(name).touch()
    Path("src/shop/models/port.py").write_text("from . import layers")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("src.shop", "has no __main__.py"),
        ("src.shop.missing", "no module src.shop.missing"),
        ("src/shop", "not a module name"),
        ("pytest", "does not instrument installed libraries"),
    ],
)
def test_invalid_module_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        resolve_script("torch", name, [], is_module=True)


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        (".", "PYTHONPATH=src parity check --module original.py shop.models.port"),
        ("src", "parity check --module ../original.py shop.models.port"),
        ("src/shop/models", "cd ../.. && parity check --module ../original.py shop.models.port"),
    ],
)
def test_module_command_suits_the_current_directory(monkeypatch, directory, expected):
    keras = resolve_script("keras", "original.py", [], is_module=False)
    torch = resolve_script("torch", "src/shop/models/port.py", ["-n", "1"], is_module=False)
    request = Request(keras, torch, 2, frozenset(["shuffle"]), full=True, seeds=3)
    monkeypatch.chdir(directory)
    command = CheckCommand(request, sys.executable, DEFAULT_TIMEOUT_SECONDS).format_with_modules()
    assert command == f"{expected} --torch-args '-n 1' --fit 2 --accept shuffle --seeds 3 --full"
