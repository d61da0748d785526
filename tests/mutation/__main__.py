"""Run the check on seeded mutants of correct pairs, classified by real runs of the scripts.

The exit code is 0 if the unmutated pairs pass, no harmful mutant passes, and at least 95% of the
harmless mutants pass.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.mutation.campaign import ResultStore, check_mutants, list_baseline_trials, select_mutants
from tests.mutation.summary import format_summary, meets_targets


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--harmful", type=int, default=300, help="mutants that change the outcome")
    parser.add_argument("--harmless", type=int, default=100, help="mutants that preserve it")
    parser.add_argument("--jobs", type=int, default=2, help="worker processes")
    parser.add_argument(
        "--results", type=Path, help="a JSON Lines file to append to and resume from"
    )
    parser.add_argument(
        "--recheck", action="store_true", help="reuse the stored real runs, but not the verdicts"
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in ("OMP_NUM_THREADS", "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS"):
        os.environ.setdefault(name, "1")  # More threads only add contention on tiny models.
    counts = {"harmful": arguments.harmful, "harmless": arguments.harmless}
    executor = ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as directory:
        store = ResultStore(arguments.results or Path(directory, "results.jsonl"))
        try:
            trials = select_mutants(arguments.seed, counts, store, executor)
            print(f"Classified {len(trials)} mutants. Running the checks.", file=sys.stderr)
            trials = list_baseline_trials() + trials
            check_mutants(trials, store, executor, reuse=not arguments.recheck)
        finally:
            executor.shutdown(cancel_futures=True)
    print(format_summary(trials))
    return int(not meets_targets(trials))


if __name__ == "__main__":
    sys.exit(main())
