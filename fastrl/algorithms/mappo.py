"""Multi-agent PPO: IPPO with a critic that sees the whole game (Yu et al. 2022, arXiv 2103.01955)."""

import dataclasses

from fastrl.algorithms.ippo import IPPOSettings, parallel_learner, play_and_learn
from fastrl.envs.games.source import GameSource
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.agent import Agent
from fastrl.training.fields import setting
from fastrl.training.run import Run
from fastrl.training.teams import open_games, policy_for


@dataclasses.dataclass(frozen=True, kw_only=True)
class MAPPOSettings(IPPOSettings):
    use_state: bool = setting(
        True,
        f.flag,
        "Show the critic the environment's state(), if there is one. Otherwise it sees all agents' observations.",
    )

    def check_together(self) -> None:
        if self.baseline == "shared":
            raise ValueError("MAPPO's critic sees more than the policy, so it cannot be baseline='shared'; IPPO's can")


class MAPPO(Agent[MAPPOSettings]):
    """PPO for each agent of a parallel PettingZoo environment, with a critic that sees the state of the whole game.

    The policies see only their own agent's observation.

    Without `env.state()`, or with `use_state=False`, the critic sees all the observations and a flag for each agent
    that is present. If the policy has image settings or a `network`, the critic reads the agent's observation through
    layers like the policy's, and the state joins them as a flat vector. A `value_network` gets the state alone. With
    one agent and no `state()`, both MAPPO and IPPO are PPO.
    """

    name = "mappo"
    settings_class = MAPPOSettings
    source_class = GameSource
    uses_clusters = False
    policy_for = policy_for

    def build(self, run: Run[MAPPOSettings]) -> None:
        engine = open_games(run, "MAPPO", turn_based=False)
        engine.centralize(run.settings.use_state)
        self.learner = parallel_learner(run, engine)

    def iterate(self, run: Run[MAPPOSettings]) -> Metrics:
        return play_and_learn(run, self.learner)
