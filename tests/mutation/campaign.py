"""Select mutants with the oracle, and run the check on them."""

import json
import tempfile
from concurrent.futures import as_completed
from dataclasses import asdict, dataclass
from itertools import islice
from unittest import mock

import parity
from tests.helpers.preloaded import PreloadedProcess
from tests.helpers.scripts import get_finding_ids
from tests.mutation.catalog import PAIRS, SIDES, Mutant, create_baseline
from tests.mutation.generator import generate_mutants
from tests.mutation.oracle import Outcome, compare_outcomes, run_script

KERAS_FRACTION = 0.2
REQUIRED_EFFECTS = {"harmful": "changed", "harmless": "unchanged"}


@dataclass
class Trial:
    mutant: Mutant
    group: str
    """`harmful` or `harmless`, by the mutant's operator, or `baseline`."""
    effect: str
    """The result of `compare_outcomes`."""
    verdict: str | None = None
    """The check's verdict, `error` if the check raised, or `None` if it did not run."""
    details: str = ""

    @property
    def is_selected(self):
        return self.group == "baseline" or self.effect == REQUIRED_EFFECTS[self.group]

    @property
    def has_passed(self):
        return self.verdict in ("same", "rounding")


class ResultStore:
    """The results of real runs and checks by mutant, in the JSON Lines file at `path`."""

    def __init__(self, path):
        self._path = path
        self._results = {}
        content = path.read_bytes() if path.exists() else b""
        complete_lines = content[: content.rfind(b"\n") + 1]  # An interrupt can cut the last line.
        if complete_lines != content:
            path.write_bytes(complete_lines)
        for record in map(json.loads, complete_lines.splitlines()):
            self._results[record["task"], record["digest"]] = record["result"]

    def compute_results(self, task, mutants, executor, *, reuse=True):
        """Return `task(mutant)` for each of `mutants`, storing each new result as it arrives."""
        keys = [(task.__name__, mutant.compute_digest()) for mutant in mutants]
        futures = {
            executor.submit(task, mutant): (key, mutant)
            for key, mutant in dict(zip(keys, mutants, strict=True)).items()
            if not reuse or key not in self._results
        }
        for future in as_completed(futures):
            (name, digest), mutant = futures[future]
            self._results[name, digest] = result = future.result()
            record = {"task": name, "digest": digest, "operator": mutant.operator, "result": result}
            with self._path.open("a") as file:
                print(json.dumps(record), file=file)
        return [self._results[key] for key in keys]


def run_oracle(mutant):
    outcome = run_script(mutant)
    return outcome and asdict(outcome)


def run_check(mutant):
    """Return the check's verdict for `mutant`, and its findings or its exception as text."""
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("parity.checks.scripts.workers.start_process", PreloadedProcess),
    ):
        paths = mutant.write_scripts(directory)
        try:
            report = parity.check(paths["keras"], paths["torch"])
        except Exception as error:
            return "error", repr(error)
    return report.verdict, ", ".join(get_finding_ids(report))


def select_mutants(seed, counts, store, executor):
    """Return a `Trial` for each mutant drawn until each group has its number in `counts`."""

    def compute_outcomes(mutants):
        results = store.compute_results(run_oracle, mutants, executor)
        return [result and Outcome(**result) for result in results]

    baselines = {(pair, side): create_baseline(pair, side) for pair in PAIRS for side in SIDES}
    trials = []
    for group, count in counts.items():
        keras_count = round(count * KERAS_FRACTION)
        for side, remaining_count in (("keras", keras_count), ("torch", count - keras_count)):
            sequence = generate_mutants(seed, group, side)
            while mutants := list(islice(sequence, remaining_count)):
                unmutated = [baselines[mutant.pair, side] for mutant in mutants]
                outcomes = compute_outcomes(unmutated + mutants)
                for mutant, expected, actual in zip(
                    mutants, outcomes, outcomes[len(mutants) :], strict=False
                ):
                    if expected is None:
                        raise RuntimeError(f"The {side} script of {mutant.pair.name} fails.")
                    trials.append(Trial(mutant, group, compare_outcomes(expected, actual)))
                    remaining_count -= trials[-1].is_selected
    return trials


def list_baseline_trials():
    """Return a `Trial` for each unmutated pair. If one does not pass, its mutants prove nothing."""
    return [Trial(create_baseline(pair, "torch"), "baseline", "unchanged") for pair in PAIRS]


def check_mutants(trials, store, executor, *, reuse=True):
    """Set the verdict of each selected trial of `trials`."""
    selected = [trial for trial in trials if trial.is_selected]
    mutants = [trial.mutant for trial in selected]
    results = store.compute_results(run_check, mutants, executor, reuse=reuse)
    for trial, result in zip(selected, results, strict=True):
        trial.verdict, trial.details = result
