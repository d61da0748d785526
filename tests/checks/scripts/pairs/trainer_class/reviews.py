"""Token sequences whose label says whether they hold more kind words than harsh ones."""

import numpy as np

VOCABULARY = 30
LENGTH = 8


def load_reviews():
    rng = np.random.default_rng(5)
    tokens = rng.integers(0, VOCABULARY, size=(250, LENGTH))
    mood = rng.normal(size=VOCABULARY)
    score = (mood - mood.mean())[tokens].sum(axis=1) + rng.normal(size=250)
    labels = (score > 0).astype("float32")
    return (tokens[:190], labels[:190]), (tokens[190:], labels[190:])
