"""Run the benchmarks and print Markdown tables: `python -m benchmarks [NAME ...]`."""

import importlib
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Cost


def format_duration(cost: Cost) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if cost.seconds >= size:
            return f"{float(f'{cost.seconds / size:.3g}'):,g} {unit}"
    return f"{cost.seconds * 1e6:.3g} µs"


def print_table(name: str) -> None:
    print(f"\n## {name}\n\n| What | Time | Peak MB | Beside | Its time | Times faster |")
    print("|---|--:|--:|---|--:|--:|")
    for row in importlib.import_module(f"benchmarks.bench_{name}").measure_rows():
        peak = "" if row.cost.peak_mb is None else f"{row.cost.peak_mb:,.0f}"
        ratio = row.baseline.seconds / row.cost.seconds
        cells = [
            row.label,
            format_duration(row.cost),
            peak,
            row.baseline_name,
            format_duration(row.baseline),
        ]
        print(f"| {' | '.join(cells)} | {float(f'{ratio:.3g}'):,g} |", flush=True)


def main() -> None:
    files = sorted(Path(__file__).parent.glob("bench_*.py"))
    default_names = [file.stem.removeprefix("bench_") for file in files]
    default_names.remove("gpu")  # It needs CUDA, so it runs only when named.
    names = sys.argv[1:] or default_names
    if len(names) == 1:
        print_table(names[0])
    else:
        # One process per benchmark, so that its imports and memory do not affect the next.
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)


if __name__ == "__main__":
    main()
