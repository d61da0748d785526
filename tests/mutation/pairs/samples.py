"""The data set of all pairs. It stands for a file on disk, so it is never mutated."""

import numpy as np


def load_samples(task):
    """Return 80 rows of 4 features, and noisy targets for `task`."""
    generator = np.random.default_rng(1)
    features = generator.normal(size=(80, 4)).astype("float32")
    scores = features[:, 0] - features[:, 1] + 0.8 * generator.normal(size=80)
    targets = {
        "regression": scores[:, None].astype("float32"),
        "binary": (scores[:, None] > 0.6).astype("float32"),
        "multiclass": np.digitize(scores, [-0.7, 0.7]),
    }
    return features, targets[task]
