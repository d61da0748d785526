"""Start a worker in an interpreter that may lack stop-parity: `python bootstrap.py MODULE FD...`.

Only stop-parity's packages become importable, not the other packages of their environment.
"""

import importlib
import importlib.machinery
import sys
from pathlib import Path
from typing import Any


class _PackageFinder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in ("parity", "keras_side", "torch_side"):
            return None
        return importlib.machinery.PathFinder.find_spec(name, [str(Path(__file__).parents[2])])


if __name__ == "__main__":
    sys.path = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    sys.meta_path.insert(0, _PackageFinder)
    importlib.import_module("parity.runner.worker").main(*sys.argv[1:])
