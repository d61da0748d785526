"""Edits that give the small pair several trainings, and the faults that only those can have."""

import textwrap
from pathlib import Path
from typing import NamedTuple

import parity
from parity.checks import causes
from parity.checks.findings import Cause
from tests.helpers.scripts import DATA, KERAS, TORCH, apply_edits

_SPLIT = """\
X, Y = np.roll(X, 30, 0), np.roll(Y, 30)
x_train, y_train, x_val, y_val = X[:70], Y[:70], X[70:], Y[70:]
"""
MOMENTUM = {"SGD(0.1)": "SGD(0.1, momentum=0.5)"}, {"lr=0.1": "lr=0.1, momentum=0.5"}
CHECKPOINT = "keras.callbacks.ModelCheckpoint('best.keras', save_best_only=True)"
RESET = 'best, wait, kept = float("inf"), 0, None\n'


class Pair(NamedTuple):
    keras: str = KERAS
    torch: str = TORCH

    def edit(self, keras=None, torch=None):
        return Pair(apply_edits(self.keras, keras), apply_edits(self.torch, torch))

    def repeat_for_folds(self, count=2):
        """Put everything after the data into a loop over `count` folds."""
        parts = (source.partition(DATA) for source in self)
        loop = f"for fold in range({count}):\n"
        return Pair(*(a + b + loop + textwrap.indent(_SPLIT + c, "    ") for a, b, c in parts))

    def add_phase(self, keras="", torch=""):
        """Run the code `keras` and `torch` after the training, and then train again."""
        fit = self.keras[self.keras.index("model.fit(") :]
        loop = self.torch[self.torch.index(RESET) :]
        return Pair(f"{self.keras}{keras}\n{fit}", f"{self.torch}{torch}\n{loop}")

    def check(self, **options):
        paths = Path("train_keras.py"), Path("train_torch.py")
        for path, source in zip(paths, self, strict=True):
            path.write_text(source)
        return parity.check(*paths, **options)


def in_first_fold(statement):
    """Return an edit that runs the one-line `statement` only in the first fold."""
    return {statement: f"if not fold: {statement}"}


FOLDS = Pair().repeat_for_folds()
RECOMPILE = "model.compile(keras.optimizers.SGD(0.1, 0.5), model.loss, metrics=['accuracy'])"
NEW_OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)"
WITH_MOMENTUM = Pair().edit(*MOMENTUM)
WITH_CHECKPOINT = WITH_MOMENTUM.edit(
    {
        "callbacks = [": f"checkpoint = {CHECKPOINT}\ncallbacks = [checkpoint, ",
        ", min_delta=1e-3, restore_best_weights=True": "",
        "": "model.load_weights('best.keras')",
    },
    {
        "best - 1e-3": "best",
        "kept = copy.deepcopy(model.state_dict())": "torch.save(model.state_dict(), 'best.pt')",
        "load_state_dict(kept)": "load_state_dict(torch.load('best.pt'))",
    },
)


class LeakCase(NamedTuple):
    cause: Cause
    pair: Pair


LEAK_CASES = {
    "best value of the previous fold": LeakCase(
        causes.LEAKED_BEST, FOLDS.edit(torch=in_first_fold(RESET))
    ),
    "model of the previous fold": LeakCase(
        causes.LEAKED_WEIGHTS,
        FOLDS.edit(
            torch=in_first_fold("model = nn.Sequential(")
            | in_first_fold("torch_side.init_like_keras(model)")
        ),
    ),
    "optimizer of the previous phase": LeakCase(
        causes.LEAKED_OPTIMIZER, WITH_MOMENTUM.add_phase(keras=RECOMPILE)
    ),
    "weights initialized between the phases": LeakCase(
        causes.DISCARDED_WEIGHTS, Pair().add_phase(torch="torch_side.init_like_keras(model)")
    ),
    "second phase from the last epoch": LeakCase(
        causes.CONTINUED_EPOCH,
        Pair()
        .add_phase(torch="# between")
        .edit(
            torch={
                "model.load_state_dict(kept)\n# between": "best_model = copy.deepcopy(model)\n"
                "best_model.load_state_dict(kept)"
            }
        ),
    ),
    "checkpoint callback that Keras shares": LeakCase(
        causes.KERAS_KEEPS_BEST,
        WITH_CHECKPOINT.repeat_for_folds().edit(in_first_fold("checkpoint = keras")),
    ),
    "missing second phase": LeakCase(
        causes.UNPAIRED_TRAINING, Pair(keras=Pair().add_phase().keras)
    ),
    "additional second phase": LeakCase(
        causes.UNPAIRED_TRAINING, Pair(torch=Pair().add_phase().torch)
    ),
    "error between the phases": LeakCase(
        causes.UNREACHED_TRAINING, Pair().add_phase(keras="assert len(model.history.epoch) > 10")
    ),
}
