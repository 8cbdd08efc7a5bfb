"""The metrics of the latest episodes, which every algorithm logs."""

import warnings
from collections.abc import Sequence

import numpy as np

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.storage.history import Metrics

WINDOW = 100


class RecentEpisodes:
    """Means over the last 100 episodes, or over all that the latest iteration ended if those are more."""

    def __init__(self, info_keys: Sequence[str]) -> None:
        self._names = ["episode_return", "episode_length", *(f"info/{key}" for key in info_keys)]
        self._rows = np.zeros((0, len(self._names)))
        self._count = 0
        self._absent = dict(enumerate(info_keys, start=2))  # by column; neither given by an episode nor warned of

    def add(self, returns: np.ndarray, lengths: np.ndarray, info: np.ndarray) -> None:
        new = np.column_stack([returns, lengths, *info.T])
        self._rows = np.concatenate([self._rows, new])[-max(WINDOW, len(new)) :]
        self._count += len(new)
        self._note_given()

    def _note_given(self) -> None:
        self._absent = {column: key for column, key in self._absent.items() if np.isnan(self._rows[:, column]).all()}

    def warn_of_absent_keys(self) -> None:
        if self._count and self._absent:
            keys = ", ".join(map(repr, self._absent.values()))
            self._absent = {}
            warnings.warn(f"log_info names {keys}, which no episode has given in its last info", stacklevel=3)

    def add_ended(self, batch: Batch, info: np.ndarray) -> None:
        ended = batch.terminated | batch.truncated
        self.add(batch.episode_returns[ended], batch.episode_steps[ended] + 1, info)

    def metrics(self) -> Metrics:
        """NaN until an episode has given the value."""
        known = ~np.isnan(self._rows)
        with np.errstate(invalid="ignore"):
            means = self._rows.sum(axis=0, where=known) / known.sum(axis=0)
        return {"episodes": self._count, **dict(zip(self._names, means.tolist(), strict=True))}

    def state_dict(self) -> Tree:
        return {"count": self._count, "rows": self._rows.copy()}

    def load_state_dict(self, state: Tree) -> None:
        rows = np.array(state["rows"], np.float64).reshape(-1, len(self._names))
        self._count = checks.integer("the count of episodes", state["count"])
        self._rows = rows
        self._note_given()
