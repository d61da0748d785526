"""The data and the initial kernels of both scripts."""

import numpy as np

random = np.random.RandomState(0)
x = random.randn(250, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3] + 0.5 * random.randn(250, 1)
x_train, y_train, x_val, y_val = x[:150], y[:150], x[150:], y[150:]
start = [0.3 * random.randn(8, 32), 0.2 * random.randn(32, 1)]


def report(stop_epoch, best_epoch, val_loss):
    print(f"stopped at {stop_epoch}, best epoch {best_epoch}, val_loss now {val_loss:.9f}")
