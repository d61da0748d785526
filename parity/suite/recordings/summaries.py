"""Fingerprints and sketches of large arrays. The file format depends on their exact values."""

import hashlib
import json
import math
from dataclasses import asdict

import numpy as np

from parity.protocol.problem import Problem
from parity.protocol.trace import Weights


def compute_fingerprint(problem: Problem) -> str:
    """Return the SHA-256 of every field of `problem` that affects training."""
    description = {
        "layers": [[type(layer).__name__, asdict(layer)] for layer in problem.layers],
        "loss": problem.loss,
        "optimizer": [problem.optimizer, dict(problem.optimizer_options)],
        "plateau": None if problem.plateau is None else dict(problem.plateau),
        "schedule": [problem.epochs, problem.batch_size, problem.validation_freq, problem.seed],
        "script": {name: list(map(float, curve)) for name, curve in problem.script.items()},
    }
    digest = hashlib.sha256(json.dumps(description, sort_keys=True, default=float).encode())
    for array in (*problem.train, *(problem.validation or ()), *problem.initial_weights):
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array, "<f8").tobytes())
    return digest.hexdigest()


def compute_sketch(weights: Weights) -> list[float]:
    """Return the L2 norm and a fixed, order-dependent projection of each array in `weights`."""
    numbers = []
    with np.errstate(all="ignore"):
        for array in weights:
            flat = array.astype(float).ravel()
            projection = np.cos(np.arange(flat.size))
            numbers += [math.sqrt(flat @ flat), float(flat @ projection)]
    return numbers
