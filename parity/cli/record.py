from pathlib import Path
from typing import Annotated, Any

import typer

from parity.cli import options
from parity.cli.output import print_blocks
from parity.report.blocks import Paragraph, format_count


@options.with_settings
def record(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The recording to write.")],
    problems: options.Problems = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE if it exists.")
    ] = False,
    seed: options.Seed = None,
    data_dir: options.DataDir = None,
    **settings: Any,
) -> None:
    """Train in Keras only, and write the results to a file for `parity verify`.

    Example: parity record classifier --out keras.json
    """
    from parity.suite.recordings import record

    recording = record(
        problems or None, out=out, overwrite=overwrite, seed=seed, data_dir=data_dir, **settings
    )
    cases = format_count(sum(len(problem.cases) for problem in recording.problems), "setting")
    print_blocks([Paragraph(f"Recorded {cases} on {recording.release} in {out}.")])
