"""A stored state, for an agent with another number of environments or other logged keys."""

from collections.abc import Sequence

import numpy as np

from fastrl._base.treefile import Tree


def _merged(stored: object, fresh: object, old: int, new: int) -> object:
    if isinstance(stored, dict) and isinstance(fresh, dict):
        merged = {key: _merged(value, fresh.get(key), old, new) for key, value in stored.items()}
        return merged | {key: fresh[key] for key in ("num_envs",) if key in stored and key in fresh}
    if isinstance(stored, np.ndarray) and isinstance(fresh, np.ndarray):
        rows_each, rest = divmod(len(stored) if stored.ndim else 0, old)
        has_rows_for_each = rows_each and not rest and fresh.shape == (rows_each * new, *stored.shape[1:])
        return fresh if has_rows_for_each and (old != new or rows_each == 1) else stored
    return stored


def with_new_environments(stored: Tree, fresh: Tree, old: int, new: int) -> Tree:
    """All that has rows for each of the `old` environments comes from the state of a `fresh` agent with `new` ones."""
    merged = {name: _merged(stored[name], fresh[name], old, new) for name in ("learner", "parts")}
    return stored | merged | {"envs": fresh["envs"]}


def with_logged_keys(stored: Tree, old: Sequence[str], new: Sequence[str]) -> Tree:
    """The latest episodes have NaN for the `new` keys of log_info that were not among the `old` ones."""
    if old == new:
        return stored
    recent = stored["parts"]["recent"]
    before, logged, after = np.split(recent["rows"], [2, 2 + len(old)], axis=1)
    columns = [logged[:, old.index(key)] if key in old else np.full(len(logged), np.nan) for key in new]
    rows = np.column_stack([before, *columns, after])
    return stored | {"parts": stored["parts"] | {"recent": recent | {"rows": rows}}}
