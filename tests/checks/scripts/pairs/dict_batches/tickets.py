"""A table of support tickets in three classes of unequal size."""

import numpy as np
import pandas as pd

FEATURES = [f"f{i}" for i in range(8)]


def load_tickets():
    rng = np.random.default_rng(3)
    priority = rng.choice(3, size=270, p=[0.6, 0.3, 0.1])
    centers = rng.normal(scale=0.7, size=(3, 8))
    frame = pd.DataFrame(centers[priority] + rng.normal(size=(270, 8)), columns=FEATURES)
    frame["priority"] = priority
    return frame.iloc[:200], frame.iloc[200:]
