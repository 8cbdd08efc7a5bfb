"""Whoever plays an agent in an evaluation: a policy, chance, or a function."""

import os
import reprlib
from collections.abc import Callable
from typing import Protocol

import numpy as np
from gymnasium import Space

from fastrl._base.paths import FilePath, full_path
from fastrl.envs.games.agents import AgentName
from fastrl.envs.spaces import Action, Observation, boxes_of, is_bounded, only_parts, ordered_like
from fastrl.envs.text_parts import warn_of_text, without_text
from fastrl.policies.policy import Policy, actor_of, architecture_of, check_fits
from fastrl.policies.team import policy_in_seat
from fastrl.rollouts.functions import Chooser, PolicyFunction, chooser_for
from fastrl.rollouts.games.seats import Seat
from fastrl.storage.checkpoints import load_policy

RANDOM = "random"
SELF = "self"
OpponentFunction = Callable[[Observation, np.ndarray | None], Action]
Opponent = FilePath | Policy | OpponentFunction
_RANDOM_BINS = "uniform:101"


class Player(Protocol):
    observation_space: Space  # the parts that it sees, in its order

    def begin(self, count: int) -> None:
        """Before that many games."""

    def act(self, games: np.ndarray, observations: np.ndarray, masks: np.ndarray, streams: np.ndarray) -> np.ndarray:
        """Rows of actions for those `games`. The arrays have a row for each of all."""

    def leave(self, flagged: np.ndarray) -> None: ...


class PolicyPlayer:
    def __init__(self, policy: Policy, agent: AgentName, spaces: tuple[Space, Space], explores: bool) -> None:
        own = policy_in_seat(policy, agent)
        seen = without_text(only_parts(spaces[0], architecture_of(own)["keys"], "the policy's keys"))
        self.observation_space = ordered_like(seen, own.observation_space)
        check_fits(own, self.observation_space, spaces[1])
        self._actor = actor_of(own)
        self._explores = explores

    def begin(self, count: int) -> None:
        self._seat = Seat(self._actor, count)

    def act(self, games: np.ndarray, observations: np.ndarray, masks: np.ndarray, streams: np.ndarray) -> np.ndarray:
        inputs = self._seat.inputs(games, observations)
        return self._seat.act(self._actor, games, inputs, masks, streams if self._explores else None).actions

    def leave(self, flagged: np.ndarray) -> None:
        self._seat.vacate(flagged)


class FunctionPlayer:
    def __init__(self, chooser: Chooser) -> None:
        self.observation_space = chooser.observation_space
        self._chooser = chooser

    def begin(self, count: int) -> None:
        """It has no memory of ours."""

    def leave(self, flagged: np.ndarray) -> None:
        """Nor any to clear."""

    def act(self, games: np.ndarray, observations: np.ndarray, masks: np.ndarray, streams: np.ndarray) -> np.ndarray:
        return self._chooser.act(observations[games], masks[games])


def own_player(
    policy: Policy | PolicyFunction, agent: AgentName, spaces: tuple[Space, Space], explores: bool
) -> Player:
    if isinstance(policy, Policy):
        return PolicyPlayer(policy, agent, spaces, explores)
    warn_of_text(spaces[0])
    return FunctionPlayer(chooser_for(policy, without_text(spaces[0]), spaces[1]))


def _uniform_policy(observation_space: Space, action_space: Space) -> Policy:
    """Numbers without bounds are standard normal."""
    boxes = boxes_of(action_space)
    head = _RANDOM_BINS if boxes and all(is_bounded(box).all() for box in boxes) else "scaled"
    policy = Policy(observation_space, action_space, hidden=(), action_head=head, initial_log_std=0.0)
    return policy.with_weights(np.zeros_like(policy.weights))


def checked_opponent(opponent: object) -> str | Policy | OpponentFunction:
    """RANDOM or SELF, or else a policy or a function. A path is read."""
    if isinstance(opponent, Policy) or callable(opponent) or (isinstance(opponent, str) and opponent in (RANDOM, SELF)):
        return opponent
    expected = (
        f"an opponent must be {RANDOM!r}, {SELF!r}, a policy, the path of one, or a function of (observation, mask)"
    )
    if not isinstance(opponent, str | os.PathLike):
        raise TypeError(f"{expected}; got {reprlib.repr(opponent)}")
    if not full_path(opponent).exists():
        raise ValueError(f"{expected}; there is no file {os.fspath(opponent)!r:.200}")
    return load_policy(opponent)


def opponent_name(opponent: Opponent) -> str:
    if isinstance(opponent, str | os.PathLike):
        return os.fspath(opponent)
    return "a policy" if isinstance(opponent, Policy) else getattr(opponent, "__name__", "a function")


def opponent_player(
    opponent: str | Policy | OpponentFunction, agent: AgentName, spaces: tuple[Space, Space], readable: Space
) -> Player:
    """A policy draws its actions, or else all games might be the same one. Chance is given the `readable` parts."""
    if isinstance(opponent, Policy):
        return PolicyPlayer(opponent, agent, spaces, True)
    if callable(opponent):
        return FunctionPlayer(Chooser(opponent, without_text(spaces[0]), spaces[1], "the opponent"))
    return PolicyPlayer(_uniform_policy(readable, spaces[1]), agent, (readable, spaces[1]), True)
