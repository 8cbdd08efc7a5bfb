"""fastrl episodes."""

import csv
import math
import sys
from pathlib import Path

import click

from fastrl.cli.paths import EXISTING_PATH
from fastrl.storage.episodes import stored_episodes


@click.command()
@click.argument("run", type=EXISTING_PATH)
def episodes(run: Path) -> None:
    """Print every training episode of a run folder as CSV."""
    stored = stored_episodes(run)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(stored.dtype.names or ())
    for rows in stored.pieces():
        writer.writerows(["" if math.isnan(value) else value for value in row] for row in rows.tolist())
