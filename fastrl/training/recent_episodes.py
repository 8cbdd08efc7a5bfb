"""The metrics of the latest episodes, which every algorithm logs."""

import math
import warnings
from collections.abc import Sequence

import numpy as np

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl.envs.results import succeeded
from fastrl.storage.history import Metrics

WINDOW = 100


class RecentEpisodes:
    """Means over the last 100 episodes, or over all that the latest iteration ended if those are more.

    Those lag far behind a policy that improves quickly, so `latest_return` is over the present iteration's alone.
    """

    def __init__(self, info_keys: Sequence[str], gives_success: bool = False) -> None:
        """Unless the environment is known to give it, `success_rate` is logged from when an episode first does."""
        self._gives_success = self._is_known_to_give = gives_success
        self._successes = np.zeros(0, bool)  # Apart from the rows, since older states have only those.
        self._names = ["episode_return", "episode_length", *(f"info/{key}" for key in info_keys)]
        self._rows = np.zeros((0, len(self._names)))
        self.count = 0
        self.begin_iteration()
        self._absent = dict(enumerate(info_keys, start=2))  # by column; neither given by an episode nor warned of

    @property
    def logged(self) -> list[str]:
        """The names of the values that an episode gives at its end."""
        return self._names[2:]

    def begin_iteration(self) -> None:
        self._latest_count = 0
        self._latest_sum = 0.0

    def add(self, returns: np.ndarray, lengths: np.ndarray, info: np.ndarray) -> None:
        """`info` is as in Ended."""
        new = np.column_stack([returns, lengths, *info.T[:-1]])
        if len(new):
            self._gives_success = self._gives_success or not np.isnan(info[:, -1]).all()
            self._successes = np.concatenate([self._successes, succeeded(info[:, -1])])
        self._successes = self._successes[-max(WINDOW, len(new)) :]
        self._rows = np.concatenate([self._rows, new])[-max(WINDOW, len(new)) :]
        self.count += len(new)
        self._latest_count += len(new)
        self._latest_sum += float(returns.sum())
        self._note_given()

    def _note_given(self) -> None:
        self._absent = {column: key for column, key in self._absent.items() if np.isnan(self._rows[:, column]).all()}

    def warn_of_absent_keys(self) -> None:
        if self.count and self._absent:
            keys = ", ".join(map(repr, self._absent.values()))
            self._absent = {}
            warnings.warn(f"log_info names {keys}, which no episode has given in its last info", stacklevel=3)

    def metrics(self) -> Metrics:
        """NaN until an episode has given the value."""
        known = ~np.isnan(self._rows)
        with np.errstate(invalid="ignore"):
            means = self._rows.sum(axis=0, where=known) / known.sum(axis=0)
        latest = self._latest_sum / self._latest_count if self._latest_count else math.nan
        metrics = {
            "episodes": self.count,
            **dict(zip(self._names, means.tolist(), strict=True)),
            "latest_return": latest,
        }
        if self._gives_success:
            count = len(self._successes)
            metrics["success_rate"] = np.count_nonzero(self._successes) / count if count else math.nan
        return metrics

    def state_dict(self) -> Tree:
        successes = {"successes": self._successes.copy(), "gives_success": self._gives_success}
        return {"count": self.count, "rows": self._rows.copy(), **successes}

    def load_state_dict(self, state: Tree) -> None:
        rows = np.array(state["rows"], np.float64).reshape(-1, len(self._names))
        successes = np.array(state.get("successes", []), bool).ravel()
        gives_success = checks.boolean("gives_success", state.get("gives_success", False))
        self.count = checks.integer("the count of episodes", state["count"])
        self._successes = successes
        self._gives_success = gives_success or self._is_known_to_give
        self._rows = rows
        self._note_given()
