"""Scores a policy on whole games: in every seat, or in one against an opponent."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fastrl._base import checks, seeds
from fastrl.envs.games.agents import Roster, concerning
from fastrl.envs.games.source import GameSource, TurnBasedSource
from fastrl.envs.games.steppers import GameStepper
from fastrl.envs.results import SUCCESS_KEY
from fastrl.envs.spaces import ActionCodec
from fastrl.policies.policy import Policy
from fastrl.policies.team import TeamPolicy
from fastrl.rollouts.functions import PolicyFunction, envs_for_function
from fastrl.rollouts.games.players import (
    RANDOM,
    SELF,
    Opponent,
    Player,
    checked_opponent,
    opponent_name,
    opponent_player,
    own_player,
)
from fastrl.rollouts.scores import MatchEvaluation, TeamEvaluation, episode_streams, outcomes_of, successes_of
from fastrl.rollouts.stepped_engine import ENDLESS_EPISODE_STEPS, reset_seeds

_DEFAULT_NUM_ENVS = 10
_DEFAULT_COMPILED_GAMES = 256


class Contest(NamedTuple):
    """The arguments of `evaluate` that say what is played."""

    episodes: int
    seed: int
    deterministic: bool = True
    max_episode_steps: int | None = None
    opponent: Opponent | None = None
    first_seat: int = 0


class _Games(NamedTuple):
    """A row for each, and for some a column for each agent."""

    env_streams: np.ndarray
    streams: np.ndarray
    returns: np.ndarray
    took_part: np.ndarray
    lengths: np.ndarray
    info: np.ndarray


def source_class_for(policy: Policy | PolicyFunction, opponent: object) -> type[GameSource]:
    """Some ids have both interfaces."""
    takes_turns = policy.turn_based if isinstance(policy, TeamPolicy) else opponent is not None
    return TurnBasedSource if takes_turns else GameSource


def own_players(policy: Policy | PolicyFunction, roster: Roster, explores: bool = False) -> list[Player]:
    """The policy in every seat, provided that it fits."""
    players: list[Player] = []
    for agent, *spaces in zip(*roster[:3], strict=True):
        with concerning(agent):
            players.append(own_player(policy, agent, (spaces[0], spaces[1]), explores))
    return players


def opposing_players(opponent: Opponent, roster: Roster, own: Sequence[Player]) -> list[Player]:
    checked = checked_opponent(opponent)
    if len(roster.agents) < 2:
        raise ValueError(f"an opponent needs a game of two or more agents, but this has only {roster.agents[0]!r:.80}")
    players = []
    for agent, observations, actions, player in zip(*roster[:3], own, strict=True):
        with concerning(agent, "the opponent's agent"):
            players.append(opponent_player(checked, agent, (observations, actions), player.observation_space))
    return players


def _play_wave(
    stepper: GameStepper,
    count: int,
    players: Sequence[Player],
    games: _Games,
    chosen: np.ndarray,
    limit: int | None,
    watch: Callable[[], object],
) -> None:
    """One whole game in each environment. Taking the first to finish would favour short ones."""
    seated = np.resize(chosen, count)
    streams = games.streams[seated]
    active = np.arange(count) < len(chosen)
    actions = [np.zeros((count, ActionCodec(space).size)) for space in stepper.roster.action_spaces]
    for player in players:
        player.begin(count)
    sight = stepper.reset(reset_seeds(games.env_streams[chosen]))
    watch()
    for _ in range(limit or ENDLESS_EPISODE_STEPS):
        for agent, player in enumerate(players):
            if len(acting := np.flatnonzero(sight.acting[:, agent] & active)):
                seen = sight.observations[agent], sight.masks[agent]
                actions[agent][acting] = player.act(acting, *seen, streams[:, agent])
        turn = stepper.step(actions, active)
        watch()
        playing = seated[active]
        games.returns[playing] += turn.rewards[active]
        games.took_part[playing] |= (sight.acting | turn.involved)[active]
        games.lengths[playing] += 1
        games.info[playing] = turn.info[active]
        for agent, player in enumerate(players):
            player.leave(turn.terminated[:, agent] | turn.truncated[:, agent])
        active &= ~turn.over
        if not active.any():
            return
        sight = turn.next
    if limit is None:
        warnings.warn(f"a game was cut after {ENDLESS_EPISODE_STEPS:,} steps; set max_episode_steps", stacklevel=2)


def _new_games(contest: Contest, agents: int) -> _Games:
    env_streams = episode_streams(contest.seed, contest.episodes)[:, 0]
    count = len(env_streams)
    checks.fits_in_memory(f"episodes={count}", 64 * count * agents)
    streams = seeds.streams(seeds.generator(contest.seed, "evaluation of agents"), count, agents)
    shape = streams.shape
    return _Games(
        env_streams, streams, np.zeros(shape), np.zeros(shape, bool), np.zeros(count, int), np.zeros((count, 1))
    )


def _default_num_envs(policy: Policy | PolicyFunction, source: GameSource, episodes: int) -> int:
    if not isinstance(policy, Policy):
        return envs_for_function(source)
    most = _DEFAULT_COMPILED_GAMES if source.compiled else max(_DEFAULT_NUM_ENVS, source.workers)
    return source.fixed_num_envs or min(checks.integer("episodes", episodes, 1), most)


def evaluate_games(
    policy: Policy | PolicyFunction,
    source: GameSource,
    contest: Contest,
    num_envs: int | None = None,
    watch: Callable[[], object] = lambda: None,
) -> TeamEvaluation | MatchEvaluation:
    """Against an opponent, the policy takes the seats in turn. `watch` follows every step."""
    explores = not checks.boolean("deterministic", contest.deterministic)
    limit = contest.max_episode_steps
    limit = None if limit is None else checks.integer("max_episode_steps", limit, 1)
    count = source.check_num_envs(_default_num_envs(policy, source, contest.episodes) if num_envs is None else num_envs)
    with contextlib.closing(source.open_games(count, [SUCCESS_KEY])) as stepper:
        roster = stepper.roster
        agents = len(roster.agents)
        games = _new_games(contest, agents)
        everyone = np.arange(len(games.lengths))
        seats = (contest.first_seat + everyone) % agents
        own = own_players(policy, roster, explores)
        opponent = contest.opponent
        if opponent is None:
            is_rival = policy.turn_based if isinstance(policy, TeamPolicy) else roster.turn_based
            opponent = RANDOM if is_rival and agents > 1 else SELF
        tables = [(own, everyone)]
        if is_match := opponent != SELF:
            others = opposing_players(opponent, roster, own)
            tables = [([*others[:i], own[i], *others[i + 1 :]], everyone[seats == i]) for i in range(agents)]
        for players, chosen in tables:
            stepper.observe([player.observation_space for player in players], None)
            for first in range(0, len(chosen), count):
                _play_wave(stepper, count, players, games, chosen[first : first + count], limit, watch)

    common = games.lengths, source.engine
    successes = successes_of(games.info[:, 0])
    if is_match:
        names = tuple(roster.agents[seat] for seat in seats)
        outcomes = outcomes_of(games.returns, seats)
        returns = games.returns[everyone, seats]
        return MatchEvaluation(
            returns, *common, successes=successes, opponent=opponent_name(opponent), seats=names, outcomes=outcomes
        )
    returns = np.where(games.took_part, games.returns, np.nan)
    by_agent = dict(zip(roster.agents, returns.T, strict=True))
    return TeamEvaluation(np.nanmean(returns, axis=1), *common, successes=successes, agent_returns=by_agent)
