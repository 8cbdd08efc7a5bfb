"""What an evaluation gives."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.values import percent, shown_return
from fastrl.envs.games.agents import AgentName
from fastrl.envs.results import succeeded
from fastrl.rollouts.intervals import Interval, mean_interval, rate_interval

# A lead of this many Elo points makes the odds ten to one.
ELO_SCALE = 400.0


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """Each episode's unscaled return and length, and the engine that ran them.

    `successes` says whether each episode's last info had a true "is_success". It is None if none had that key.
    """

    returns: np.ndarray
    lengths: np.ndarray
    engine: str
    successes: np.ndarray | None = dataclasses.field(default=None, kw_only=True)

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    @property
    def interval(self) -> Interval | None:
        """The (low, high) 95% confidence interval of `mean`, by Student's t. It is None for a single episode.

        It covers the luck of the episodes, but not that of training: `fastrl.statistics` is for several runs.
        """
        return mean_interval(self.returns)

    @property
    def success_rate(self) -> float | None:
        """The share of the episodes that succeeded, or None if the environment does not say."""
        return None if self.successes is None else float(self.successes.mean())

    @property
    def success_interval(self) -> Interval | None:
        """Wilson's 95% confidence interval of `success_rate`, or None where that is None."""
        return None if self.successes is None else rate_interval(self.successes)

    def __repr__(self) -> str:
        success = "" if self.success_rate is None else f", success {percent(self.success_rate)}"
        figures = f"return {self.mean:.6g} +- {self.std:.3g}{success} over {len(self.returns)} episodes"
        return f"Evaluation({figures}{_shown_interval(self.interval)})"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TeamEvaluation(Evaluation):
    """Of a policy that plays every agent. An episode's return is the mean over the agents that took part.

    `agent_returns` has each agent's own, which is NaN where it took no part.
    """

    agent_returns: dict[AgentName, np.ndarray]

    @property
    def agent_means(self) -> dict[AgentName, float]:
        """Each agent's mean return, over the episodes in which it took part."""
        return {agent: known_mean(returns) for agent, returns in self.agent_returns.items()}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class MatchEvaluation(Evaluation):
    """Of a policy that plays one agent of each game, as `seats` lists them, against an opponent who plays the others.

    `outcomes` has 1 where its return was higher than every other player's, 0 where the best equalled it, and else -1.
    """

    opponent: str
    seats: tuple[AgentName, ...]
    outcomes: np.ndarray

    @property
    def win_rate(self) -> float:
        """The share of the games that it won."""
        return float(np.mean(self.outcomes == 1))

    @property
    def win_interval(self) -> Interval:
        """Wilson's 95% confidence interval of `win_rate`."""
        return rate_interval(self.outcomes == 1)

    @property
    def draw_rate(self) -> float:
        """The share of the games that it drew."""
        return float(np.mean(self.outcomes == 0))

    @property
    def loss_rate(self) -> float:
        """The share of the games that it lost."""
        return float(np.mean(self.outcomes == -1))

    @property
    def rating(self) -> float:
        """Its lead over the opponent in Elo points. One further draw keeps that finite."""
        games = len(self.outcomes) + 1
        lead = int(self.outcomes.sum())
        return ELO_SCALE * math.log10((games + lead) / (games - lead))

    @property
    def by_seat(self) -> dict[AgentName, "MatchEvaluation"]:
        """The games in which it played each agent."""
        return {agent: self._only(agent) for agent in dict.fromkeys(self.seats)}

    def _only(self, agent: AgentName) -> "MatchEvaluation":
        games = [game for game, seat in enumerate(self.seats) if seat == agent]
        arrays = {name: value[games] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(self, seats=(agent,) * len(games), **arrays)  # type: ignore[arg-type]

    @property
    def summary(self) -> str:
        """The three rates in words, for people to read."""
        return f"won {self.win_rate:.1%}, drew {self.draw_rate:.1%}, lost {self.loss_rate:.1%}"

    def __repr__(self) -> str:
        figures = f"{self.summary} of {len(self.returns)} games against {self.opponent}, return {self.mean:.3g}"
        return f"Evaluation({figures}{_shown_interval(self.interval)})"


def _shown_interval(bounds: Interval | None) -> str:
    if bounds is None or bounds[0] == bounds[1]:
        return ""
    return f"; 95% interval of the mean {shown_return(bounds[0])} to {shown_return(bounds[1])}"


def successes_of(logged: np.ndarray) -> np.ndarray | None:
    """From each episode's logged "is_success", which is NaN where it had none."""
    return None if np.isnan(logged).all() else succeeded(logged)


def known_mean(values: np.ndarray) -> float:
    """Of those that are not NaN, and NaN if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else math.nan


def outcomes_of(returns: np.ndarray, seats: np.ndarray) -> np.ndarray:
    """From returns by (game, agent), for one agent of each game. One that took no part has 0."""
    returns = np.nan_to_num(returns)
    is_own = seats[:, None] == np.arange(returns.shape[1])
    return np.sign(returns[is_own] - returns.max(axis=1, where=~is_own, initial=-np.inf)).astype(np.int64)


def pooled(results: Sequence[Evaluation]) -> Evaluation:
    """All their episodes. As within one, an episode that says nothing of its success has failed."""
    returns = np.concatenate([each.returns for each in results])
    lengths = np.concatenate([each.lengths for each in results])
    flags = [np.zeros(len(each.returns), bool) if each.successes is None else each.successes for each in results]
    is_given = any(each.successes is not None for each in results)
    return Evaluation(returns, lengths, results[0].engine, successes=np.concatenate(flags) if is_given else None)


def episode_streams(seed: int, episodes: int, repeats: int = 1) -> np.ndarray:
    count = checks.integer("episodes", episodes, 1)
    checks.fits_in_memory(f"episodes={count}", 64 * count * repeats)
    return np.tile(seeds.streams(seeds.generator(seeds.check_seed(seed), "evaluation"), count, 2), (repeats, 1))
