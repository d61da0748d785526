"""The first `sys.argv[1]` of five folds of scikit-learn's digits."""

import itertools
import sys

from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold


def generate_folds():
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    splits = StratifiedKFold(5, shuffle=True, random_state=0).split(x, y)
    for train, validation in itertools.islice(splits, int(sys.argv[1])):
        yield x[train], y[train], x[validation], y[validation]
