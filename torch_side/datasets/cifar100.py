"""A port of `keras.datasets.cifar100`: 32x32 color images in 100 classes and 20 superclasses."""

from parity.core.files import FilePath
from torch_side.choices import validate_choice
from torch_side.datasets.arrays import Dataset
from torch_side.datasets.cifar import CifarArchive

_ARCHIVE = CifarArchive(
    remote_name="cifar-100-python.tar.gz",
    checksum="85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
    directory="cifar-100-python",
    batch_names=("train", "test"),
)


def load_data(label_mode: str = "fine", cache_dir: FilePath | None = None) -> Dataset:
    """Return `(x_train, y_train), (x_test, y_test)`, with channels last and labels in a column.

    The labels are the classes if `label_mode` is "fine", and the superclasses if it is "coarse".
    """
    validate_choice("label_mode", label_mode, ("fine", "coarse"))
    train, test = _ARCHIVE.load_batches(f"{label_mode}_labels", cache_dir)
    return train, test
