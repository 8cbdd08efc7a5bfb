"""Where an expert's episodes end, and which of those ends are terminations. Every layout's flags meet here."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

TERMINATED = ("terminated", "terminations", "termination")
TIMED_OUT = ("truncated", "truncations", "truncation", "timeouts", "timeout")
# Some projects set these at a time limit too, and others do not.
DONE = ("terminals", "terminal", "dones", "done")
END_FLAGS = (*TERMINATED, *TIMED_OUT, *DONE)


def any_flag(columns: Mapping[str, np.ndarray], names: Sequence[str]) -> np.ndarray | None:
    """For each step, whether one of those columns is set. None if there is no such column."""
    found = [columns[name].reshape(len(columns[name]), -1).any(axis=1) for name in names if name in columns]
    return np.any(found, axis=0) if found else None


def lengths_between(ended: np.ndarray) -> np.ndarray:
    """Of the episodes that end at those steps. The last step ends one anyway."""
    return np.diff([0, *(np.flatnonzero(ended[:-1]) + 1), len(ended)])


def at_ends(lengths: np.ndarray, flags: np.ndarray | bool) -> np.ndarray:
    """A flag for each episode, as one for each step."""
    column = np.zeros(lengths.sum(), bool)
    column[lengths.cumsum() - 1] = flags
    return column


def terminations(lengths: np.ndarray, extras: Mapping[str, np.ndarray], time_limit: int | None) -> np.ndarray:
    """For each step, whether its episode terminated there. Where the flags leave that open, its length decides."""
    ends = lengths.cumsum() - 1
    terminated = any_flag(extras, TERMINATED)
    timed_out = any_flag(extras, TIMED_OUT)
    done = any_flag(extras, DONE)
    flagged = done if terminated is None else terminated
    if flagged is not None and (inside := np.count_nonzero(flagged) - np.count_nonzero(flagged[ends])):
        message = f"the demonstrations flag {inside:,} ends inside their episodes, which are ignored"
        warnings.warn(f"{message}; leave out the episodes' lengths to end them there", stacklevel=2)
    if terminated is not None:
        return at_ends(lengths, terminated[ends])
    if done is not None and timed_out is not None:
        return at_ends(lengths, done[ends] & ~timed_out[ends])
    if done is not None:
        return at_ends(lengths, done[ends] & (lengths < (time_limit or lengths.max())))
    guess = lengths < (time_limit or lengths.max())
    guess[-1] = False  # It may have been cut.
    if timed_out is not None:
        return at_ends(lengths, guess & ~timed_out[ends])
    if guess.sum() > 1 and (lengths == lengths[0]).all():
        warnings.warn(
            f"every demonstration ends after {lengths[0]:,} steps, before the time limit of {time_limit:,}, and counts"
            " as terminated; if they were cut, give them the extra 'truncated'",
            stacklevel=2,
        )
    return at_ends(lengths, guess)
