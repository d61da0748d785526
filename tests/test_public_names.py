import inspect

import pytest

import parity
import torch_side

PUBLIC_OBJECTS = [
    getattr(package, name) for package in (parity, torch_side) for name in package.__all__
]
PUBLIC_FUNCTIONS = list(filter(inspect.isfunction, PUBLIC_OBJECTS))


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda f: f.__name__)
def test_public_function_documents_every_parameter(function):
    args_section = function.__doc__.partition("Args:")[2]
    assert [
        name for name in inspect.signature(function).parameters if f"{name}:" not in args_section
    ] == []
