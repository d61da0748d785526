"""Convert and check seeded Keras scripts, and print the count of each outcome."""

import argparse
import os
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from parity.checks.scripts import workers
from tests.conversion.generated.verification import Outcome, verify_script
from tests.helpers.preloaded import PreloadedProcess


def main():
    parser = argparse.ArgumentParser("python -m tests.conversion.generated", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first script")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--no-check", action="store_true", help="only lint and run each port")
    parser.add_argument("--output-directory", type=Path, help="where the scripts are kept")
    arguments = parser.parse_args()
    output_directory = (arguments.output_directory or Path(tempfile.mkdtemp())).resolve()
    for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ.setdefault(name, "1")
    workers.start_process = PreloadedProcess
    counts = Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        directory = output_directory / str(seed)
        directory.mkdir(parents=True, exist_ok=True)
        os.chdir(directory)
        try:
            outcome = verify_script(seed, check=not arguments.no_check)
        except Exception:
            outcome = Outcome("exception", traceback.format_exc())
        counts[outcome.status] += 1
        print(f"{directory}: {outcome.status}\n{outcome.details}".strip(), flush=True)
    print(", ".join(f"{status}: {count}" for status, count in counts.most_common()))
    return counts["pass"] != arguments.count


if __name__ == "__main__":
    raise SystemExit(main())
