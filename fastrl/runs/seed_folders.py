"""Several seeds of one run: which they are, and the folder seed-N that each gets."""

import re
import reprlib
from pathlib import Path

from fastrl._base import checks

MAX_SEEDS = 1000
_FOLDER = re.compile(r"seed-(0|[1-9][0-9]*)")
_RANGE = re.compile(r"([0-9]{1,19})(?:-([0-9]{1,19}))?")


def _seeds_in_text(text: str) -> list[int]:
    """Empty if it is not a list of numbers and ranges."""
    matches = [_RANGE.fullmatch(part) for part in re.split(r"[,\s]+", text.strip("[], "))]
    spans = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match]
    # One number alone could be a seed or a count of seeds.
    if text.isdigit() or not all(matches) or not all(spans):
        return []
    return [seed for span in spans[: MAX_SEEDS + 1] for seed in span[: MAX_SEEDS + 1]]


def check_seeds(name: str, value: object) -> tuple[int, ...]:
    """From a list, or from text such as 0,1,2 or 0-4."""
    if isinstance(value, str):
        value = _seeds_in_text(value) or value
    if not isinstance(value, list) or not value:
        raise ValueError(f"{name} must be a list such as 0,1,2 or a range such as 0-4, got {reprlib.repr(value)}")
    if len(value) > MAX_SEEDS:
        raise ValueError(f"{name} is over the limit of {MAX_SEEDS:,} seeds")
    seeds = tuple(checks.integer(f"each of {name}", seed) for seed in value)
    if len(set(seeds)) < len(seeds):
        raise ValueError(f"{name} holds the seed {max(seeds, key=seeds.count)} twice")
    return seeds


def seed_folder(parent: Path, seed: int) -> Path:
    return parent / f"seed-{seed}"


def seed_folders(parent: Path) -> dict[int, Path]:
    """Those that exist, in the order of their seeds."""
    found = {int(match[1]): path for path in parent.glob("seed-*") if (match := _FOLDER.fullmatch(path.name))}
    return {seed: found[seed] for seed in sorted(found) if found[seed].is_dir()}
