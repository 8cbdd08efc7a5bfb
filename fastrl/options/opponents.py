"""Whom self-play meets: a pool of its own past versions, with Elo ratings, and fixed opponents to be judged by."""

import dataclasses
import functools
import math
import os
import reprlib
from collections.abc import Sequence

import numpy as np

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl._base.treefile import Tree
from fastrl.policies.policy import Policy, actor_of
from fastrl.policies.serialization import policy_from_tree, policy_to_tree
from fastrl.policies.team import SharedPolicy, TeamPolicy, shared_policies, with_shared
from fastrl.rollouts.games.engine import Finished
from fastrl.rollouts.games.players import RANDOM, SELF, checked_opponent
from fastrl.rollouts.scores import ELO_SCALE, known_mean, outcomes_of
from fastrl.storage.checkpoints import interpreting
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.fields import setting
from fastrl.training.run import Run
from fastrl.training.teams import team_in

MAX_POOL_SIZE = 1000
# The old rating weighs as much as this many games, so that a single game moves it as Elo's K = 16 does.
_PRIOR_GAMES = 42
_POOL = f.when("pool_size")


def _check_opponents(name: str, value: object) -> tuple[str, ...]:
    listed: Sequence = value if isinstance(value, list | tuple) else [value]
    if not listed or not all(isinstance(each, str | os.PathLike) for each in listed):
        raise TypeError(
            f"{name} must list {RANDOM!r} or paths of saved policies, got {reprlib.repr(value)};"
            " agent.rate also takes policies and functions"
        )
    return tuple(dict.fromkeys(each if isinstance(each, str) else os.fspath(each) for each in listed))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpponentSettings:
    pool_size: int = setting(
        10,
        functools.partial(checks.integer, maximum=MAX_POOL_SIZE),
        "The number of past versions of the policy that are kept as opponents.",
    )
    snapshot_every: int = setting(
        20_000,
        f.count,
        "The number of steps after which the current policy joins the pool of opponents.",
        needs=_POOL,
        change=f.ANY_TIME,
        is_step=True,
    )
    past_share: float = setting(
        0.5,
        f.fraction,
        "The share of games that are played against past versions of the policy.",
        needs=_POOL,
        change=f.ANY_TIME,
    )
    opponents: tuple[str, ...] = setting(
        (RANDOM,), _check_opponents, "The opponents in evaluations: random, self, or the paths of saved policies."
    )


def rating_after(rating: float, rivals: np.ndarray, outcomes: np.ndarray) -> float:
    """Elo's update for games against those ratings, as one step that many games cannot make overshoot."""
    expected = 0.5 + 0.5 * np.tanh((rating - rivals) * math.log(10) / ELO_SCALE / 2)
    surprise = float(np.sum((outcomes + 1) / 2 - expected))
    return rating + 4 * ELO_SCALE / math.log(10) * surprise / (len(outcomes) + _PRIOR_GAMES)


def _arrays_of(team: TeamPolicy) -> Tree:
    (shared,) = shared_policies(team)
    policy = shared.policy
    statistics = {"mean": policy.observation_mean, "std": policy.observation_std}
    return {"weights": policy.weights, "biases": shared.biases, **statistics}


class Pool:
    """The latest snapshots of the run's policy, in a ring. Each keeps the rating that the policy had then."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._size = size = run.settings_of(OpponentSettings).pool_size
        like = _arrays_of(team_in(run)) | {"steps": np.zeros((), np.int64), "ratings": np.zeros(())}
        checks.fits_in_memory(f"pool_size={size}", 8 * size * sum(array.nbytes for array in like.values()))
        self._rings = {name: np.zeros((size, *array.shape), array.dtype) for name, array in like.items()}
        self._taken = 0
        self._rating = np.zeros(())
        self._teams: list[TeamPolicy] | None = None
        run.keep_in_step(self._forget_teams)

    def _forget_teams(self) -> None:
        self._teams = None

    def begin(self) -> None:
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        if not self._size:
            return
        now = _arrays_of(team_in(self._run)) | {"steps": self._run.steps, "ratings": self._rating}
        self._rings = {name: ring.copy() for name, ring in self._rings.items()}
        for name, ring in self._rings.items():
            ring[self._taken % self._size] = now[name]
        self._taken += 1
        self._forget_teams()

    def _team_at(self, place: int) -> TeamPolicy:
        team = team_in(self._run)
        (shared,) = shared_policies(team)
        own = {name: ring[place] for name, ring in self._rings.items()}
        clip = actor_of(shared.policy).scaling.clip
        policy = shared.policy.with_weights(own["weights"])
        policy = policy.with_observation_stats(own["mean"], own["std"], clip=None if math.isinf(clip) else clip)
        return with_shared(team, [SharedPolicy(policy, shared.agents, frozen(own["biases"], np.float32))])

    @property
    def teams(self) -> list[TeamPolicy]:
        """In the order of the ring, by which running games know them."""
        if self._teams is None:
            self._teams = [self._team_at(place) for place in range(min(self._taken, self._size))]
        return self._teams

    def by_steps(self) -> dict[int, TeamPolicy]:
        """From the oldest to the newest."""
        return dict(sorted(zip(self._rings["steps"].tolist(), self.teams, strict=False), key=lambda pair: pair[0]))

    def follow(self, finished: Finished) -> Metrics:
        """Rates the policy by its games against past versions, and takes a snapshot if one is due."""
        if not self._size:
            return {}
        met = finished.lineups.any(axis=1)
        lineups = finished.lineups[met]
        outcomes = outcomes_of(finished.returns[met], lineups.argmin(axis=1))
        rivals = self._rings["ratings"][lineups - 1].mean(axis=1, where=lineups > 0)
        self._rating = np.array(rating_after(float(self._rating), rivals, outcomes))
        every = self._run.settings_of(OpponentSettings).snapshot_every
        if self._run.steps // every > self._rings["steps"].max() // every:
            self._take_snapshot()
        shares = {"wins/past": known_mean(outcomes == 1), "losses/past": known_mean(outcomes == -1)}
        return {"rating": float(self._rating), **shares}

    def state_dict(self) -> Tree:
        return {**self._rings, "taken": self._taken, "rating": self._rating}

    def load_state_dict(self, state: Tree) -> None:
        if (state["std"][: state["taken"]] <= 0).any():
            raise ValueError("the pool's std must be above 0")
        self._rings = {name: state[name] for name in self._rings}
        self._taken = state["taken"]
        self._rating = state["rating"]
        self._forget_teams()


class _Stored(str):
    """The path of an opponent, with the policy that a checkpoint holds for it."""

    policy: Policy


def fixed_opponents(run: Run) -> dict[str, str | Policy]:
    """By name. Checkpoints hold their policies, so the files are not needed again."""
    opponents: Tree = {}
    for name in run.settings_of(OpponentSettings).opponents:
        opponents[str.__str__(name)] = name.policy if isinstance(name, _Stored) else checked_opponent(name)
    trees = [policy_to_tree(each) for each in opponents.values() if isinstance(each, Policy)]
    run.attachments["opponents"] = lambda: {"policies": trees}
    return opponents


def restored_opponents(checkpoint: Tree, policy: Policy, given: object) -> Tree:
    names = _check_opponents("opponents", checkpoint["settings"]["opponents"])
    paths = {name: _Stored(name) for name in names if name not in (RANDOM, SELF)}
    with interpreting("the checkpoint's opponents"):
        for path, tree in zip(paths.values(), checkpoint["opponents"]["policies"], strict=True):
            path.policy = policy_from_tree(tree)
    return {"opponents": tuple(paths.get(name, name) for name in names)}
