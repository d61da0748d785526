"""The case registry, and helpers that apply the fix printed by a finding.

A case injects one cause if `fix` is None. If `fix` is the resulting finding, it applies its fix.
"""

import re

import torch
from torch import nn
from torch.nn import functional as fn

import parity
import torch_side

CASES = {}
_NAMES = {"torch": torch, "nn": nn, "F": fn, "torch_side": torch_side, "parity": parity}


def register_case(cause):
    def register(case):
        CASES[case.__name__.removeprefix("inject_")] = cause, case
        return case

    return register


def evaluate_fix(fix, pattern, **names):
    """Evaluate the code that `pattern` captures in `fix.fix`, with `names` in scope."""
    return eval(re.search(pattern, fix.fix)[1], _NAMES | names)


def get_fix_arguments(fix, faulty_arguments):
    """Return `faulty_arguments`, updated from the "Build it with ..." text of `fix`, if any."""
    if fix is None:
        return faulty_arguments
    return faulty_arguments | eval(f"dict({re.search(r'with (.*)[.]$', fix.fix)[1]})")


def run_snippet(fix, **names):
    names |= _NAMES
    exec(fix.snippet, names)
    return names


def evaluate_snippet(fix):
    return eval(fix.snippet, dict(_NAMES))


def apply_optimizer_fix(port, fix):
    if fix:
        port.optimizer = run_snippet(fix, model=port.model, optimizer=port.optimizer)["optimizer"]
    return port
