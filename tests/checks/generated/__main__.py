"""Run the check on generated pairs: `python -m tests.checks.generated [first_seed last_seed]`."""

import sys
from collections import Counter

import keras

import parity
from tests.checks.generated.pairs import build_pair

GROUPS = ("correct ports", "early faults", "late faults")
PASSING_VERDICTS = ("same", "rounding")


def check_pair(pair):
    """Return the verdict for `pair`, and its findings or exception as text."""
    try:
        report = parity.check_port(**pair.arguments)
    except Exception as error:
        return "raised", repr(error)
    return report.verdict, ", ".join(
        f"{finding.stage}/{finding.name}" for finding in report.findings
    )


def main(first=0, last=199):
    totals, mismatch_count = {group: Counter() for group in GROUPS}, 0
    for seed in range(first, last + 1):
        for faulty in (False, True):
            keras.utils.clear_session()
            pair = build_pair(seed, faulty)
            verdict, reasons = check_pair(pair)
            totals[GROUPS[1 + pair.fault.late] if faulty else GROUPS[0]][verdict] += 1
            if verdict not in (("different",) if faulty else PASSING_VERDICTS):
                mismatch_count += 1
                expected = pair.fault or "correct port"
                print(f"{verdict} [{reasons}] for {expected}; {pair.description}", flush=True)
    for group, verdicts in totals.items():
        print(f"{group}: {', '.join(f'{count} {name}' for name, count in verdicts.most_common())}")
    return int(mismatch_count > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
