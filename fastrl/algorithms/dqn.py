"""Deep Q-learning (Mnih et al. 2015), with parameter noise (arXiv 1706.01905) and learning from feedback."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._base import checks, seeds
from fastrl._base.treefile import Tree
from fastrl.algorithms.architecture import MEMORY
from fastrl.algorithms.core import settings as s
from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.core.settings import inherited, setting, without
from fastrl.algorithms.off_policy.exploration import Habits
from fastrl.algorithms.off_policy.feedback import FeedbackLog
from fastrl.algorithms.off_policy.loop import Arrays, OffPolicyAgent, with_moments
from fastrl.algorithms.off_policy.settings import OffPolicySettings, share_schedule
from fastrl.envs.source import EnvLike
from fastrl.policies.actor import Actor
from fastrl.policies.policy import OUTPUT_GAIN, Policy, Query, actor_of
from fastrl.storage.history import Metrics

# Feedback actions are drawn from softmax(SHARPNESS * predicted feedback).
SHARPNESS = 10.0
_FOLLOW_SCHEDULE = -1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
@without(*MEMORY)
class DQNSettings(OffPolicySettings):
    layer_norm: bool = inherited(OffPolicySettings, "layer_norm", True)
    n_step: int = inherited(OffPolicySettings, "n_step", 3)
    learning_rate: Schedule = inherited(OffPolicySettings, "learning_rate", "linear:1e-3,5e-5")
    buffer_size: int = inherited(OffPolicySettings, "buffer_size", 100_000)
    gradient_steps: int = inherited(OffPolicySettings, "gradient_steps", 32)
    batch_size: int = inherited(OffPolicySettings, "batch_size", 64)
    tau: float = inherited(OffPolicySettings, "tau", 1.0)
    max_grad_norm: float | None = inherited(OffPolicySettings, "max_grad_norm", 10.0)
    param_noise_std: float = inherited(OffPolicySettings, "param_noise_std", 0.01)
    param_noise_target: float | None = setting(
        None, s.optional(s.positive), "The KL divergence to aim at; none means that of epsilon-greedy."
    )
    target_update_every: int = setting(256, s.count, "Steps between moves of the target network.")
    epsilon: Schedule = setting("linear:1,0.02,0.2", share_schedule, "Share of random actions.")
    double_q: bool = setting(True, s.flag, "Let the online network choose the action that the target scores.")
    dueling: bool = setting(False, s.flag, "Split the last hidden layer into a value and an advantage stream.")
    huber_delta: float | None = setting(20.0, s.optional(s.positive), "Where the loss turns linear; none means never.")
    rl_importance: Schedule = setting("linear:0,1,0.5", share_schedule, "With feedback, the share of Q's actions.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dueling and (not self.hidden or self.hidden[-1] < 2):
            raise ValueError(f"dueling needs a last hidden layer of at least 2 units, got hidden={self.hidden}")


class DQN(OffPolicyAgent[DQNSettings]):
    """Deep Q-learning, for Discrete actions.

    In Python, `feedback(observation, action)` may rate each step just taken with a number, or return None.
    """

    name = "dqn"
    _settings_class = DQNSettings
    _loss_names = ("value_loss", "q_mean", "feedback_loss")

    def __init__(
        self, env: EnvLike, *, feedback: Callable[[Any, Any], float | None] | None = None, **rest: Any
    ) -> None:
        if feedback is not None and not callable(feedback):
            raise TypeError(f"feedback must be a function of (observation, action), got {feedback!r}")
        if feedback is None and rest.get("rl_importance", 1) not in (1, DQNSettings.rl_importance):
            raise ValueError(f"rl_importance is 1 without feedback, got {rest['rl_importance']!r}")
        self._ask = feedback
        super().__init__(env, **rest)

    @classmethod
    def _arguments_to_restore(cls, checkpoint: Tree, policy: Policy, given: dict[str, Any]) -> dict[str, Any]:
        feedback, parts = given.pop("feedback", None), checkpoint.get("parts")
        if (isinstance(parts, dict) and "feedback" in parts) != (feedback is not None):
            missing = "the run learned from a function; pass it again as fastrl.load(path, feedback=...)"
            raise ValueError(missing if feedback is None else "feedback was given, but the run had none")
        return {
            **super()._arguments_to_restore(checkpoint, policy, given),
            **({"feedback": feedback} if feedback else {"rl_importance": 1}),
        }

    def _objects_given(self) -> set[str]:
        return super()._objects_given() | ({"feedback"} if self._ask else set())

    @property
    def epsilon(self) -> float:
        """The share of random actions. Assign a number to override the schedule, and None to follow it again."""
        return self._overridable("epsilon", self._settings.epsilon)

    @epsilon.setter
    def epsilon(self, value: float | None) -> None:
        self._state["epsilon"] = _FOLLOW_SCHEDULE if value is None else checks.real("epsilon", value, 0, 1)

    @property
    def rl_importance(self) -> float:
        """The share of actions that come from Q rather than from feedback. It can be assigned like `epsilon`."""
        return self._overridable("rl_importance", self._settings.rl_importance) if self._ask else 1.0

    @rl_importance.setter
    def rl_importance(self, value: float | None) -> None:
        share = _FOLLOW_SCHEDULE if value is None else checks.real("rl_importance", value, 0, 1)
        if self._ask is None and value not in (None, 1):
            raise ValueError(f"rl_importance is 1 without feedback, got {value!r}")
        self._state["rl_importance"] = share
        self._publish()

    def _overridable(self, name: str, schedule: Schedule) -> float:
        return self._scheduled(schedule) if self._state[name] == _FOLLOW_SCHEDULE else self._state[name]

    def _calls_python_each_step(self) -> bool:
        return self._ask is not None or super()._calls_python_each_step()

    def _new_policy(self) -> Policy:
        chosen, action_space = self._settings, self._engine.spaces[1]
        if not isinstance(action_space, spaces.Discrete):
            others = "DDPG, TD3, SAC, PPO or ES" if isinstance(action_space, spaces.Box) else "PPO or ES"
            raise ValueError(f"DQN needs Discrete actions, got {action_space}; use {others}")
        policy = Policy(
            *self._engine.spaces,
            hidden=chosen.hidden,
            activation=chosen.activation,
            layer_norm=chosen.layer_norm,
            seed=chosen.seed,
            **chosen._architecture(),
        )
        if self._ask and actor_of(policy).frames:
            raise ValueError(
                "feedback rates observations as they came, so images cannot be resized, stacked or reordered"
            )
        return policy

    def _set_up(self) -> None:
        self._state = {"epsilon": _FOLLOW_SCHEDULE, "rl_importance": _FOLLOW_SCHEDULE}
        super()._set_up()
        self._feedback = None
        if self._ask:
            field, seed = self._observation_field, self._derived_seed("feedback")
            self._feedback = FeedbackLog(self._ask, self._engine.spaces, field, self._settings.buffer_size, seed)
            self._parts["feedback"] = self._feedback.buffer

    def _initial_nets(self) -> Arrays:
        actor = actor_of(self._policy)
        nets = {**with_moments("q", actor.weights), "q_target": actor.weights.copy()}
        if self._ask:
            rng = seeds.generator(self._settings.seed, "feedback weights")
            nets |= with_moments("feedback", actor.spec.initial_weights(rng, OUTPUT_GAIN))
        return nets

    def _q_weights(self) -> np.ndarray:
        """A dueling head is linear, so for acting it folds into a plain output layer."""
        weights = self._state["nets"]["q"].copy()
        if self._settings.dueling:
            output = actor_of(self._policy).spec.named(weights)["out/w"]
            value_units, mean = len(output) // 2, output.mean(axis=1, keepdims=True)
            output[:value_units], output[value_units:] = mean[:value_units], (output - mean)[value_units:]
        return weights

    def _feedback_weights(self) -> np.ndarray:
        weights = self._state["nets"]["feedback"].copy()
        parts = actor_of(self._policy).spec.named(weights)
        parts["out/w"] *= SHARPNESS
        parts["out/b"] *= SHARPNESS
        return weights

    def _publish(self) -> None:
        self._policy = self._policy.with_weights(
            self._q_weights() if self.rl_importance >= 0.5 else self._feedback_weights()
        )

    def _exploring_actor(self) -> Actor:
        return self._actor_with(self._q_weights()) if self._ask else actor_of(self._policy)

    def _watcher(self) -> Callable[..., None] | None:
        return self._feedback.watch if self._feedback else None

    def _habits(self, warming_up: bool) -> Habits:
        if warming_up and self._state["epsilon"] == _FOLLOW_SCHEDULE:
            random_share = 1.0
        else:
            random_share = 0.0 if self._settings.param_noise else self.epsilon
        mentor = self._actor_with(self._feedback_weights()) if self._ask else None
        return Habits(random_share, mentor, 1 - self.rl_importance)

    def _prepare(self, rows: Arrays, positions: np.ndarray, rng: np.random.Generator) -> tuple[Any, dict[str, float]]:
        from fastrl.graphs.dqn import QLearner

        chosen = self._settings
        moves = np.diff(positions // chosen.target_update_every)
        rows["tau"] = (1 - (1 - chosen.tau) ** moves).astype(np.float32)
        if self._feedback:
            rows |= self._feedback.minibatches(len(moves), chosen.batch_size)
        knobs = {"huber_delta": chosen.huber_delta or 1e30, "has_feedback": float(self._feedback_count > 0)}
        return QLearner(actor_of(self._policy).spec, chosen.double_q, chosen.dueling), knobs

    @property
    def _feedback_count(self) -> int:
        return len(self._feedback.buffer) if self._feedback else 0

    def _noise_gap(self, rows: Arrays) -> tuple[Callable[..., float], float]:
        choices, allowed = actor_of(self._policy).spec.outputs, rows.get("mask", True)

        def mean_kl(*outputs: np.ndarray) -> float:
            scores = (np.where(allowed, q, -1e300) for q in outputs)
            clean, noisy = (q - np.logaddexp.reduce(q, axis=1, keepdims=True) for q in scores)
            return float((np.exp(clean) * (clean - noisy)).sum(axis=1).mean())

        return mean_kl, self._settings.param_noise_target or -math.log(1 - self.epsilon + self.epsilon / choices)

    def _q(self, query: Query, actions: Any) -> np.ndarray:
        actor = self._exploring_actor()
        q = actor.spec.predict(actor.weights, actor.scaling, query.rows, self._threads)
        if actions is None:
            return q.reshape(*query.batch_shape, actor.spec.outputs)
        columns = self._actions.encode(actions, query.batch_shape) - actor.head.table[0, 0]
        return np.take_along_axis(q, columns.astype(np.int64), axis=1).reshape(query.batch_shape)

    def _iterate(self) -> Metrics:
        shares = {"epsilon": self.epsilon, "rl_importance": self.rl_importance}
        metrics = super()._iterate() | shares | {"target_updates": self._steps // self._settings.target_update_every}
        if self._feedback:
            self._publish()  # The larger share may have changed hands.
            return metrics | {"feedback_count": self._feedback_count}
        return {name: value for name, value in metrics.items() if name not in ("feedback_loss", "rl_importance")}
