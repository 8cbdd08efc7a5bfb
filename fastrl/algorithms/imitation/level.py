"""A level above the lowest. Its actions are codes, and it learns only from the steps where it chose."""

import copy
import dataclasses
from collections.abc import Callable

import numpy as np

from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl._ext.rollout import Batch
from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.imitation.coded_agent import CodedSettings
from fastrl.algorithms.imitation.critic import Critic
from fastrl.algorithms.imitation.recognition import Recognition
from fastrl.algorithms.on_policy.learner import Learner
from fastrl.algorithms.on_policy.rewards import RewardMixer
from fastrl.policies.coded import Decision
from fastrl.policies.policy import Policy, actor_of
from fastrl.rewards.source import Context, RewardSource
from fastrl.rewards.steps import Steps, on_grid, steps_of
from fastrl.rollouts.tasks import with_inputs
from fastrl.storage.history import Metrics


class _SharedCritic(RewardSource):
    """Passes on what the one critic made of the lowest level's steps."""

    name = Critic.name

    def __init__(self, scale: Schedule, normalize: bool) -> None:
        self.scale, self.normalize = scale, normalize

    def score(self, steps: Steps) -> np.ndarray:
        return steps.extras["critic"]


class Level:
    """An iteration is `improve`, then `commit`."""

    def __init__(
        self,
        chosen: CodedSettings,
        policy: Policy,
        context: Context,
        critic_scale: Schedule,
        recognition: Recognition | None,
        require_finite: Callable[..., None],
    ) -> None:
        sources = [
            _SharedCritic(critic_scale, chosen.normalize_learned_rewards),
            *([recognition] if recognition else []),
        ]
        context = dataclasses.replace(context, action_space=policy.action_space)
        self._mixer, self._require_finite = RewardMixer(sources, context, chosen.use_env_rewards), require_finite
        self._learner = Learner(chosen, actor_of(policy).spec, context.threads, chosen.num_envs, require_finite)
        self._state, self._updates = self._learner.initial_state(policy.weights), 0
        self._pending = self._state, self._updates

    def improve(
        self, policy: Policy, played: Batch, own: Decision, above: Decision | None, scores: np.ndarray, progress: float
    ) -> tuple[np.ndarray, Metrics]:
        """The new weights, from a batch without codes and the critic's (T, N) scores of it."""
        actor, no_masks, state = actor_of(policy), played.masks[..., :0], dict(self._state)
        batch = played._replace(samples=own.samples, log_probs=own.log_probs, masks=no_masks, next_masks=no_masks)
        steps = steps_of(batch, actor, policy.action_space, critic=scores, **({"latents": above.code} if above else {}))
        batch = batch._replace(rewards=on_grid(self._mixer.merge(steps, progress), batch.valid))
        batch = with_inputs(batch, above.code) if above else batch
        weights, updates, metrics = self._learner.step(state, actor, batch, self._updates, progress, own.chose)
        self._require_finite(weights, *map(np.asarray, state.values()))
        self._pending = state, updates
        return weights, {**metrics, "choices": int((own.chose & batch.valid).sum())}

    def commit(self) -> Metrics:
        metrics = self._mixer.train()
        self._state, self._updates = self._pending
        return metrics

    def forget_episodes(self) -> None:
        self._learner.forget_episodes(self._state)

    def state_dict(self) -> Tree:
        own = copy.deepcopy({"learner": self._state, "updates": self._updates})
        scaler = self._learner.reward_scaler.state_dict()
        return {"own": own, "reward_scaler": scaler, "mixer": self._mixer.state_dict()}

    def load_state_dict(self, state: Tree) -> None:
        own = checked_like({"learner": self._state, "updates": self._updates}, state["own"], "a level's state")
        self._learner.reward_scaler.load_state_dict(state["reward_scaler"])
        self._mixer.load_state_dict(state["mixer"])
        self._state, self._updates = own["learner"], own["updates"]
