"""Generative adversarial imitation learning (Ho and Ermon 2016, arXiv 1606.03476)."""

import dataclasses
import os
import reprlib
import warnings
from typing import Any, ClassVar, TypeVar

import numpy as np

from fastrl._base import checks
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.architecture import IMAGES
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.core.settings import inherited, setting, without
from fastrl.algorithms.core.warm_start import INHERITED_COUNT
from fastrl.algorithms.imitation.cloning import cloned
from fastrl.algorithms.imitation.critic import Critic
from fastrl.algorithms.imitation.expert import fitted
from fastrl.algorithms.imitation.settings import CriticSettings
from fastrl.algorithms.npo import NPO, NPOSettings
from fastrl.policies.policy import Policy, actor_of
from fastrl.rewards.source import RewardSource
from fastrl.storage.checkpoints import interpreting
from fastrl.storage.demonstrations.loading import load_demonstrations
from fastrl.storage.demonstrations.steps import Demonstrations, demonstrations_from_tree, demonstrations_to_tree
from fastrl.storage.history import Metrics


def _demonstrations_or_path(name: str, value: Any) -> Demonstrations | str:
    if not isinstance(value, Demonstrations | str | os.PathLike):
        raise TypeError(f"{name} must be a fastrl.Demonstrations or the path of some, got {reprlib.repr(value)}")
    return value if isinstance(value, Demonstrations) else os.fspath(value)


@dataclasses.dataclass(frozen=True)
class _ByLearner:
    """A fixed setting whose value follows `learner`."""

    trpo: str
    ppo: str

    def __get__(self, settings: Any, owner: Any) -> Any:
        return self if settings is None else self.ppo if settings.learner == "ppo" else self.trpo


@dataclasses.dataclass(frozen=True, kw_only=True)
@without("lbfgs_iterations", "log_kl", *IMAGES)
class GAILSettings(CriticSettings, NPOSettings):
    demonstrations: Demonstrations | str | None = setting(
        None, s.optional(_demonstrations_or_path), "The expert's steps: a file, or a Minari dataset's folder. Required."
    )
    demonstration_episodes: int | None = setting(None, s.optional(s.count), "Read only that many episodes of the file.")
    learner: str = setting("trpo", s.one_of(("trpo", "ppo")), "What improves the policy: trpo or ppo.")
    cloning_epochs: int = setting(0, checks.integer, "Passes of behaviour cloning before the first iteration.")
    cloning_learning_rate: float = setting(1e-3, s.positive, "Step size of behaviour cloning.")
    learning_rate: Schedule = setting(1e-3, s.positive_schedule, "Step size of PPO, or of the value network for TRPO.")
    epochs: int = inherited(NPOSettings, "epochs", 4)
    batch_size: int = inherited(NPOSettings, "batch_size", 256)
    use_env_rewards: bool = inherited(NPOSettings, "use_env_rewards", False)
    loss: str = inherited(NPOSettings, "loss", _ByLearner("surrogate", "surrogate_clip"), fixed=True)
    optimizer: str = inherited(NPOSettings, "optimizer", _ByLearner("trust_region", "adam"), fixed=True)


SettingsT = TypeVar("SettingsT", bound=GAILSettings)


class GAIL(NPO[SettingsT]):
    """Generative adversarial imitation: TRPO or PPO on the reward of a critic that tells the expert from the policy."""

    name = "gail"
    _settings_class: ClassVar[Any] = GAILSettings

    def _set_up(self) -> None:
        chosen, given = self._settings, self._settings.demonstrations
        if given is None:
            raise ValueError(
                f"{type(self).__name__} needs demonstrations= (or --demonstrations FILE); `fastrl record` writes some"
            )
        if isinstance(given, str):
            given = load_demonstrations(given, max_episodes=chosen.demonstration_episodes)
        elif len(given.lengths) > (chosen.demonstration_episodes or len(given.lengths)):
            raise ValueError(
                "demonstration_episodes applies to a file; use load_demonstrations(path, max_episodes=...)"
            )
        self._expert = fitted(given, self._policy.observation_space, self._policy.action_space, self._source.time_limit)
        # All that a checkpoint needs of them. Their rewards are never used.
        ends = {"terminated": self._expert.terminated}
        self._demonstrations = Demonstrations(given.observations, given.actions, lengths=given.lengths, extras=ends)
        super()._set_up()
        self._state["cloned"] = False
        self._bias_to_report = chosen.critic_reward == "positive" and not chosen.absorbing_states
        self._warn_of_bias(self._expert.terminated)

    def _own_reward_sources(self) -> list[RewardSource]:
        return [Critic(self._settings, self._expert, self._settings.gamma, self._settings.critic_scale)]

    def _warn_of_bias(self, terminated: np.ndarray) -> None:
        if self._bias_to_report and terminated.any():
            self._bias_to_report = False
            warnings.warn(
                "episodes vary in length, and critic_reward='positive' without absorbing_states pays for staying alive"
                " whatever the expert does",
                stacklevel=5,
            )

    def _iterate(self) -> Metrics:
        cloning = self._clone() if self._settings.cloning_epochs and not self._state["cloned"] else {}
        return super()._iterate() | cloning

    def _rewarded(self, batch: Batch, first: bool = True) -> Batch:
        self._warn_of_bias(batch.terminated & batch.valid)
        return super()._rewarded(batch, first)

    def _expert_inputs(self) -> np.ndarray:
        """What the policy would have seen at the expert's steps."""
        return np.array(self._expert.observations)

    def _clone(self) -> Metrics:
        chosen, inputs = self._settings, self._expert_inputs()
        if chosen.normalize_observations and not self._observation_stats.count:
            mean, variance = inputs.mean(axis=0, dtype=np.float64), inputs.var(axis=0, dtype=np.float64)
            self._observation_stats.merge_moments([INHERITED_COUNT], [mean], [INHERITED_COUNT * variance])
            self._adopt_observation_stats()
        self._graph_threads.start()
        actor = actor_of(self._policy)
        weights, loss = cloned(actor, inputs, self._expert, chosen, chosen.cloning_epochs, chosen.cloning_learning_rate)
        self._require_finite(weights)
        self._policy, self._state["cloned"] = self._policy.with_weights(weights), True
        return {"cloning_loss": loss}

    def _checkpoint(self) -> Tree:
        return super()._checkpoint() | {"demonstrations": demonstrations_to_tree(self._demonstrations)}

    @classmethod
    def _arguments_to_restore(cls, checkpoint: Tree, policy: Policy, given: dict[str, Any]) -> dict[str, Any]:
        with interpreting("the checkpoint"):
            stored = demonstrations_from_tree(checkpoint["demonstrations"])
        return {**super()._arguments_to_restore(checkpoint, policy, given), "demonstrations": stored}
