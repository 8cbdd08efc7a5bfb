"""Scores a team at intervals of steps: by itself, or against fixed opponents."""

import contextlib
from collections.abc import Mapping, Sequence

from fastrl._base.treefile import Tree
from fastrl.envs.games.source import GameSource
from fastrl.envs.source import EnvLike, EnvSource
from fastrl.policies.policy import Policy
from fastrl.rollouts.evaluation import evaluate
from fastrl.rollouts.games.evaluation import own_players
from fastrl.rollouts.games.players import SELF, Opponent
from fastrl.rollouts.scores import Evaluation, MatchEvaluation, TeamEvaluation
from fastrl.storage.history import Metrics
from fastrl.training.periodic_evaluation import PeriodicEvaluation, Task
from fastrl.training.settings import RunSettings


def _details(opponent: str, result: Evaluation) -> Metrics:
    if isinstance(result, MatchEvaluation):
        figures = {"eval_wins": result.win_rate, "eval_losses": result.loss_rate, "eval_rating": result.rating}
        return {f"{name}/{opponent}": value for name, value in figures.items()}
    assert isinstance(result, TeamEvaluation)
    return {f"eval_return/{agent}": mean for agent, mean in result.agent_means.items()}


class PeriodicGames(PeriodicEvaluation):
    """`eval_episodes` against each of the `opponents`, by name."""

    def __init__(
        self,
        settings: RunSettings,
        source: EnvSource,
        eval_env: EnvLike | Sequence[EnvLike] | None,
        opponents: Mapping[str, Opponent] | None = None,
    ) -> None:
        super().__init__(settings, source, eval_env)
        self._opponents = opponents or {SELF: SELF}

    def require_fit(self, policy: Policy, source: EnvSource) -> None:
        assert isinstance(source, GameSource)
        if not source.workers:
            with contextlib.closing(source.open_games(1)) as stepper:
                own_players(policy, stepper.roster)

    def scores(self, tasks: Sequence[Task], options: Tree) -> tuple[list[Evaluation], Metrics]:
        ((policy, env, kwargs),) = tasks
        results = []
        metrics: Metrics = {}
        for name, opponent in self._opponents.items():
            results.append(evaluate(policy, env, env_kwargs=kwargs, opponent=opponent, **options))
            metrics |= _details(name, results[-1])
        return results, metrics
