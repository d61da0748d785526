"""House prices from seven measurements."""

import numpy as np


def load_houses():
    rng = np.random.default_rng(6)
    x = rng.normal(loc=5.0, scale=2.0, size=(260, 7))
    price = x @ rng.normal(size=(7, 1)) + 0.3 * x[:, :1] ** 2 + rng.normal(scale=2, size=(260, 1))
    return x.astype("float32"), ((price - price.mean()) / price.std()).astype("float32")
