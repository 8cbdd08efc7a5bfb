"""Self-play: one network plays every seat of a turn-based game, against itself and its past, and learns by PPO."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence

from fastrl._base.schedules import Schedule
from fastrl._ext.rollout import Batch
from fastrl.algorithms.ippo import TeamLearner, TeamSettings
from fastrl.envs.games.source import TurnBasedSource
from fastrl.envs.source import EnvLike
from fastrl.options.opponents import OpponentSettings, Pool, fixed_opponents, restored_opponents
from fastrl.policies.team import TeamPolicy
from fastrl.rollouts.evaluation import evaluate
from fastrl.rollouts.games.engine import Finished
from fastrl.rollouts.games.evaluation import opposing_players, own_players
from fastrl.rollouts.games.players import SELF, Opponent
from fastrl.rollouts.scores import Evaluation
from fastrl.storage.history import Metrics
from fastrl.training.agent import Agent
from fastrl.training.fields import same_as
from fastrl.training.run import Run
from fastrl.training.team_evaluation import PeriodicGames
from fastrl.training.teams import Team, actors_of, open_games, policy_for, team_in

# After so many games against itself, a seat without any move is a mistake rather than chance.
_GAMES_BEFORE_WARNING = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfPlaySettings(OpponentSettings, TeamSettings):
    agent_index: bool = same_as(TeamSettings, "agent_index", False)
    num_envs: int = same_as(TeamSettings, "num_envs", 32)
    batch_size: int = same_as(TeamSettings, "batch_size", 256)
    learning_rate: Schedule = same_as(TeamSettings, "learning_rate", 1e-3)
    entropy_coef: Schedule = same_as(TeamSettings, "entropy_coef", 0.1)
    eval_episodes: int = same_as(TeamSettings, "eval_episodes", 200)


class SelfPlay(Agent[SelfPlaySettings]):
    """PPO on a turn-based PettingZoo environment or a CompiledGame, against itself and a pool of its past versions.

    A player's transition runs from its move to its next turn, and sums the rewards in between. The end of a game closes
    every player's, so the loser sees its loss. A move that is still open at the end of an iteration is learned in the
    next one.

    The first policy starts the pool, and `pool_size=0` turns it off. In a game against the pool, the current policy has
    one random seat, and each other seat goes to a random member. Their moves count as steps, but are not learned from.
    The fixed `opponents` are never trained against, and checkpoints hold their policies. "self" suits a cooperative
    game. A high `entropy_coef` keeps the games varied enough to cover lines that only other opponents play.

    - `wins/past` and `losses/past` are shares of the iteration's games against the pool.

    - `rating` is the Elo rating from those games. The first policy has 0, and each member keeps the rating that it
    joined with.

    - `eval_wins/NAME`, `eval_losses/NAME` and `eval_rating/NAME` are the shares and the Elo lead against a fixed
    opponent.

    - `eval_return` is the mean return against all of those, and decides which policy is the best.

    - `episode_return` is the mean over the current policy's seats.

    Without `agent_index`, the policy also plays a game that has the same spaces but other names for its players.
    """

    name = "selfplay"
    settings_class = SelfPlaySettings
    source_class = TurnBasedSource
    uses_clusters = False
    restored_arguments = {"opponents": restored_opponents}  # noqa: RUF012
    policy_for = policy_for

    def build(self, run: Run[SelfPlaySettings]) -> None:
        engine = open_games(run, "SelfPlay", turn_based=True)
        if len(engine.roster.agents) < 2:
            raise ValueError(
                f"SelfPlay needs two or more players, but the game has only {engine.roster.agents[0]!r:.80}"
            )
        rule = "SelfPlay has one network for all players, which need equal spaces"
        self.team = Team(run, engine, "all", run.settings.agent_index, rule)
        self.learner = TeamLearner(run, self.team)
        self.pool = run.learned.add(Pool(run), "pool")
        self._opponents = fixed_opponents(run)
        for opponent in self._opponents.values():
            if opponent != SELF:  # One that does not fit is refused now, and not after hours of training.
                opposing_players(opponent, engine.roster, own_players(run.policy, engine.roster))
        run.evaluation = functools.partial(PeriodicGames, opponents=self._opponents)

    def iterate(self, run: Run[SelfPlaySettings]) -> Metrics:
        cast = [actors_of(version) for version in (team_in(run), *self.pool.teams)]
        by_player, finished = self.team.engine.collect(cast, self.team.steps, run.settings.past_share)
        if not run.steps:
            self._warn_of_idle_seats(by_player, finished)
        metrics = self.learner.learn(by_player, finished)
        return metrics | self.pool.follow(finished)

    def _warn_of_idle_seats(self, by_player: Sequence[Batch], finished: Finished) -> None:
        has_moved = [bool(batch.valid.any()) for batch in by_player]
        if sum(has_moved) == 1 and (finished.lineups == 0).all(axis=1).sum() >= _GAMES_BEFORE_WARNING:
            only = self.team.engine.roster.agents[has_moved.index(True)]
            how = "info['player']" if self.run.source.compiled else "agent_selection"
            warnings.warn(f"only {only!r:.80} has moved so far; a game passes the turn by setting {how}", stacklevel=2)

    @property
    def past_policies(self) -> dict[int, TeamPolicy]:
        """The pool, by the steps at which each joined it."""
        return self.pool.by_steps()

    def evaluate_opponents(
        self,
        opponents: Mapping[str, Opponent] | None = None,
        *,
        episodes: int = 100,
        seed: int = 0,
        deterministic: bool = True,
        env: EnvLike | None = None,
    ) -> dict[str, Evaluation]:
        """What `fastrl.evaluate` gives against each of the `opponents`, by name.

        By default those are the fixed ones of the settings, and the pool's as "past/STEPS". An agent that was given
        an environment object needs another as `env`, since its own is in the middle of a game.
        """
        run = self.run
        if opponents is None:
            opponents = {**self._opponents, **{f"past/{steps}": past for steps, past in self.past_policies.items()}}
        if not isinstance(opponents, Mapping):
            raise TypeError(f"opponents must be a dict by name, such as {{'mine': function}}; got {opponents!r:.80}")
        if env is None and run.source.fixed_num_envs:
            raise ValueError("evaluate_opponents needs an environment apart from the one in training; pass env=")
        place = {"env": run.env, "env_kwargs": run.source.kwargs, "workers": run.source.workers}
        place = place if env is None else {"env": env}
        options = {"episodes": episodes, "seed": seed, "deterministic": deterministic}
        return {name: evaluate(run.policy, opponent=each, **place, **options) for name, each in opponents.items()}  # type: ignore[arg-type]
