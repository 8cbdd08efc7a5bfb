"""Deep Q-learning (Mnih et al. 2015), with double Q-learning (arXiv 1509.06461) and dueling (arXiv 1511.06581).

The default `huber_delta` is well above the usual 1, because rewards are not clipped. Where Q is near 100, a delta of 1
fits the median, and all but ignores the rare steps that end an episode. Within a round, the updates stand for evenly
spaced steps, which decides when the target network moves.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._base import checks
from fastrl._base.buffers import frozen
from fastrl._base.schedules import Numbers, Schedule
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl.envs.source import EnvLike
from fastrl.graphs.seam import Outputs
from fastrl.options.feedback import RESTORED_FEEDBACK, Feedback, FeedbackSettings, Rate
from fastrl.options.parameter_noise import ParameterNoise, ParameterNoiseSettings
from fastrl.options.quantiles import QuantileSettings, QuantileState, QuantileStep
from fastrl.policies.actor import Actor
from fastrl.policies.policy import Policy, Query
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training import q_queries
from fastrl.training.action_spaces import unsupported
from fastrl.training.agent import Agent
from fastrl.training.exploration import Exploration, Explorer
from fastrl.training.fields import same_as, setting
from fastrl.training.nets import Nets
from fastrl.training.off_policy import OffPolicyLoop
from fastrl.training.parts import Group
from fastrl.training.replay import Replay
from fastrl.training.replay_settings import OffPolicySettings, WindowSettings
from fastrl.training.run import Run
from fastrl.training.samples import Sample
from fastrl.training.valuation import Valuer
from fastrl.training.windows import Remembering
from fastrl.updates.adam import AdamScalars, AdamState
from fastrl.updates.q_learning import DQNScalars, DQNState, DQNStep


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQNSettings(QuantileSettings, FeedbackSettings, ParameterNoiseSettings, WindowSettings, OffPolicySettings):
    layer_norm: bool = same_as(OffPolicySettings, "layer_norm", True)
    n_step: int = same_as(OffPolicySettings, "n_step", 3)
    learning_rate: Schedule = same_as(OffPolicySettings, "learning_rate", "linear:1e-3,5e-5")
    buffer_size: int | None = same_as(OffPolicySettings, "buffer_size", 100_000)
    gradient_steps: int = same_as(OffPolicySettings, "gradient_steps", 32)
    batch_size: int = same_as(OffPolicySettings, "batch_size", 64)
    tau: float = same_as(OffPolicySettings, "tau", 1.0)
    max_grad_norm: float | None = same_as(OffPolicySettings, "max_grad_norm", 10.0)
    param_noise_std: float = same_as(ParameterNoiseSettings, "param_noise_std", 0.01)
    param_noise_target: float | None = setting(
        None,
        f.optional(f.positive),
        "The KL divergence that parameter noise should cause. None means as much as epsilon would cause.",
        needs=f.when("param_noise"),
        change=f.ANY_TIME,
    )
    param_noise_epsilon: Schedule = setting(
        0.0,
        f.share_schedule,
        "The share of actions that are random while parameter noise is on.",
        needs=f.when("param_noise"),
        change=f.ANY_TIME,
    )
    target_update_every: int = setting(
        256, f.count, "The number of environment steps between updates of the target network.", change=f.ANY_TIME
    )
    epsilon: Schedule = setting(
        "linear:1,0.02,0.2", f.share_schedule, "The share of training actions that are random.", change=f.ANY_TIME
    )
    double_q: bool = setting(
        True,
        f.flag,
        "Use double Q-learning: the online network chooses the action that the target network scores.",
        change=f.ON_LOAD,
    )
    dueling: bool = setting(False, f.flag, "Split the last hidden layer into a value stream and an advantage stream.")
    huber_delta: float | None = setting(
        20.0,
        f.optional(f.positive),
        "The error at which the loss turns from quadratic to linear. None keeps it quadratic.",
        needs=f.when("quantiles", None),
        change=f.ANY_TIME,
    )

    def check_together(self) -> None:
        if self.dueling and not (self.network or self.recurrent) and (not self.hidden or self.hidden[-1] < 2):
            raise ValueError(f"dueling needs a last hidden layer of at least 2 units, got hidden={self.hidden}")


class DuelingHead:
    """It is linear, so for acting it folds into a plain output layer.

    It cannot express every plain layer, so the rest of an initial policy's stays as a fixed `offset`.
    """

    def __init__(self, run: Run) -> None:
        self._spec = run.actor.spec
        output = self._spec.named(run.weights)["out/w"]
        if len(output) < 2:
            raise ValueError("dueling needs a network with at least 2 features")
        rest = output - self._folded(output)
        is_plain = run.initial_policy is not None and np.abs(rest).max() > 1e-5 * np.abs(output).max()
        self.offset = rest if is_plain else np.zeros_like(rest)

    @staticmethod
    def _folded(output: np.ndarray) -> np.ndarray:
        mean = output.mean(axis=1, keepdims=True)
        is_value = np.arange(len(output))[:, None] < len(output) // 2
        return np.where(is_value, mean, output - mean)

    def plain_matrix(self, output: np.ndarray) -> np.ndarray:
        return self._folded(output) + self.offset

    def plain(self, weights: np.ndarray) -> np.ndarray:
        weights = weights.copy()
        output = self._spec.named(weights)["out/w"]
        output[:] = self.plain_matrix(output)
        return weights

    def state_dict(self) -> Tree:
        return {"offset": self.offset.copy()}

    def load_state_dict(self, state: Tree) -> None:
        self.offset = checked_like(self.offset, state.get("offset", np.zeros_like(self.offset)), "the dueling offset")


class DQNLearner:
    def __init__(self, run: Run[DQNSettings], nets: Group) -> None:
        settings = run.settings
        self.run = run
        plain = DQNStep(run.actor.spec, settings.double_q, settings.dueling, run.actor.choice_counts)
        self.step: DQNStep | QuantileStep = plain
        state: DQNState | QuantileState = DQNState(AdamState.start(run.weights), run.weights)
        if settings.quantiles:
            self.step = QuantileStep(plain, settings.quantiles)
            state = self.step.first_state(run.weights)
        self.nets: Nets[DQNState | QuantileState] = nets.add(Nets(run, state))
        self.dueling = run.add(DuelingHead(run), "dueling", optional=True) if settings.dueling else None

    def learn(self, sample: Sample) -> Outputs:
        settings = self.run.settings
        target_moves = np.diff(sample.positions // settings.target_update_every)
        minibatches = sample.minibatches.with_columns(tau=1 - (1 - settings.tau) ** target_moves)
        scalars = DQNScalars(AdamScalars(sample.learning_rate, settings.max_grad_norm), settings.huber_delta or 1e30)
        if self.dueling and self.dueling.offset.any():
            scalars = scalars._replace(output_offset=self.dueling.offset)
        outputs = self.nets.update(self.step, minibatches, scalars)
        self.run.updates += minibatches.count
        return outputs

    def acting_weights(self) -> np.ndarray:
        state = self.nets.state
        weights = state.plain_q if isinstance(state, QuantileState) else state.q.weights
        return self.dueling.plain(weights) if self.dueling else weights

    def quantiles(self, rows: np.ndarray) -> np.ndarray:
        """(rows, outputs, quantiles)"""
        if not isinstance(self.step, QuantileStep):
            raise ValueError("q_quantiles needs an agent that learns them, such as DQN(env, quantiles=25)")
        actor = self.run.actor
        features = actor.spec.trace(self.acting_weights(), actor.scaling, rows, self.run.threads, hidden=True).hidden
        each = []
        for layer in self.step.output_layers(self.nets.state.q.weights):
            matrix = self.dueling.plain_matrix(layer[:-1]) if self.dueling else layer[:-1]
            each.append(features @ matrix + layer[-1])
        return np.stack(each, axis=-1)


def choice_distance(edges: np.ndarray, clean: np.ndarray, noisy: np.ndarray, masks: np.ndarray | None) -> float:
    """The mean KL divergence between the softmaxes of two Qs, by which parameter noise is measured.

    Each entry of an action has its own softmax, over the outputs between two `edges`.
    """

    def log_softmax(q: np.ndarray) -> np.ndarray:
        q = q if masks is None else np.where(masks, q, -1e300)
        entries = np.split(q, edges[1:-1], axis=1)
        return np.hstack([entry - np.logaddexp.reduce(entry, axis=1, keepdims=True) for entry in entries])

    log_probs = log_softmax(clean)
    return float((np.exp(log_probs) * (log_probs - log_softmax(noisy))).sum(axis=1).mean()) / (len(edges) - 1)


class Share:
    """A setting's scheduled value from 0 to 1, unless the user has assigned one."""

    FOLLOW_SCHEDULE = -1.0

    def __init__(self, run: Run[DQNSettings], name: str) -> None:
        self._run = run
        self._name = name
        self._assigned = self.FOLLOW_SCHEDULE

    @property
    def is_assigned(self) -> bool:
        return self._assigned != self.FOLLOW_SCHEDULE

    def at(self, steps: int | np.ndarray) -> Numbers:
        schedule = getattr(self._run.settings, self._name)
        return self._assigned if self.is_assigned else self._run.scheduled_at(schedule, steps)

    @property
    def value(self) -> float:
        return float(self.at(self._run.steps))

    def assign(self, value: float | None) -> None:
        self._assigned = self.FOLLOW_SCHEDULE if value is None else checks.real(self._name, value, 0, 1)

    def state_dict(self) -> Tree:
        return {self._name: self._assigned}

    def load_state_dict(self, state: Tree) -> None:
        self._assigned = state[self._name]


class DQN(Agent[DQNSettings]):
    """Deep Q-learning, for Discrete, MultiDiscrete and MultiBinary actions.

    In Python, `feedback(observation, action)` may rate each step just taken with a number, or return None.

    Training actions that do not come from Q are then drawn from softmax(10 H), where H is the predicted rating.
    `policy` follows Q while `rl_importance` is at least 0.5, and H otherwise. Without feedback, `rl_importance` is 1.

    A mask limits random and greedy actions, the target's choice and evaluation. `policy.act(observation, rng=rng)`
    samples the softmax of Q. With `dueling`, a plain `initial_policy` keeps its values.

    For an action with several entries, Q is the mean of the chosen outputs, and a random action is uniform in every
    entry. `q_values(observation)` then gives the outputs entry after entry.

    It logs `value_loss`, `q_mean`, `epsilon` and `target_updates`. With feedback it also logs `rl_importance`,
    `feedback_loss` and `feedback_count`, which is the number of stored ratings.
    """

    name = "dqn"
    settings_class = DQNSettings
    uses_clusters = False
    restored_arguments = RESTORED_FEEDBACK
    act = q_queries.act
    step = q_queries.step
    q_values = q_queries.q_values

    def __init__(self, env: EnvLike, *, feedback: Rate | None = None, **rest: Any) -> None:
        if feedback is not None and not callable(feedback):
            raise TypeError(f"feedback must be a function of (observation, action), got {feedback!r}")
        if feedback is None and rest.get("rl_importance", 1) not in (1, DQNSettings.rl_importance):
            raise ValueError(f"rl_importance is 1 without feedback, got {rest['rl_importance']!r}")
        self._rate = feedback
        super().__init__(env, **rest)

    def build(self, run: Run[DQNSettings]) -> None:
        settings = run.settings
        engine = run.open_engine(stepped=self._rate is not None)
        action_space = engine.spaces[1]
        if not isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise unsupported("DQN", "Discrete actions (or MultiDiscrete or MultiBinary)", action_space)
        run.start(Policy(*engine.spaces, **run.architecture, layer_norm=settings.layer_norm, seed=settings.seed))
        nets = run.learned.add(Group(), "nets")
        self.learner = DQNLearner(run, nets)
        self.estimate_q = self._estimate_q
        run.valuer = Valuer(self._expected_returns)
        self.feedback = Feedback(run, self._rate, nets) if self._rate else None
        self._epsilon = run.learned.add(Share(run, "epsilon"))
        self._rl_importance = run.learned.add(Share(run, "rl_importance"))
        self.explorer = run.add(Explorer(run, self._exploration, settings.param_noise_std), "exploration")
        distance = functools.partial(choice_distance, run.actor.head.edges)
        self.parameter_noise = ParameterNoise.if_enabled(run, self.explorer, distance)
        self.replay = Replay(run, engine, self.explorer, self._remembering if settings.recurrent else None)
        self.loop = OffPolicyLoop(
            run,
            self.replay,
            self._learn,
            watch=self.feedback.watch if self.feedback else None,
            after_learning=self._adapt_noise if self.parameter_noise else None,
            in_bursts=not settings.dueling,
        )
        self._publish()
        run.after_loading.append(self._publish)

    def iterate(self, run: Run[DQNSettings]) -> dict[str, Numbers]:
        cycle = self.loop.iterate()
        self._publish()
        metrics = cycle.means("value_loss", "q_mean", *(["feedback_loss"] if self.feedback else []))
        if self.parameter_noise:
            metrics |= self.parameter_noise.metrics(cycle)
        metrics["learning_rate"] = cycle.learning_rate
        metrics["epsilon"] = self._epsilon.at(cycle.start)
        if self.feedback:
            metrics["rl_importance"] = self._rl_importance.at(cycle.start)
        metrics["target_updates"] = cycle.end // run.settings.target_update_every
        if self.feedback:
            metrics["feedback_count"] = len(self.feedback.ratings)
        return metrics

    def _learn(self, sample: Sample) -> Outputs:
        outputs = self.learner.learn(sample)
        return outputs | self.feedback.learn(sample) if self.feedback else outputs

    def _adapt_noise(self, sample: Sample) -> Metrics:
        assert self.parameter_noise
        self._publish()
        return self.parameter_noise.adapt(sample, self._noise_target())

    @property
    def epsilon(self) -> float:
        """The share of random actions. Assign a number to override the schedule, and None to follow it again."""
        return self._epsilon.value

    @epsilon.setter
    def epsilon(self, value: float | None) -> None:
        self._epsilon.assign(value)

    @property
    def rl_importance(self) -> float:
        """The share of actions that come from Q rather than from feedback. It can be assigned like `epsilon`."""
        return self._rl_importance.value if self.feedback else 1.0

    @rl_importance.setter
    def rl_importance(self, value: float | None) -> None:
        if self.feedback is None and value is not None and checks.real("rl_importance", value, 0, 1) != 1:
            raise ValueError(f"rl_importance is 1 without feedback, got {value!r}")
        self._rl_importance.assign(value)
        self._publish()

    def _publish(self) -> None:
        """The policy is whichever network has the larger share of the actions."""
        mentor = self.feedback.mentor if self.feedback and self.rl_importance < 0.5 else None
        self.run.weights = mentor.weights if mentor else self.learner.acting_weights()

    def _q_actor(self) -> Actor:
        if self.feedback is None:
            return self.run.actor
        return dataclasses.replace(self.run.actor, weights=frozen(self.learner.acting_weights(), np.float32))

    def _exploration(self, warming_up: bool, steps: int | np.ndarray) -> Exploration:
        random_share: Numbers
        if warming_up and not self._epsilon.is_assigned:
            random_share = 1.0
        elif self.settings.param_noise:
            random_share = self.run.scheduled_at(self.settings.param_noise_epsilon, steps)
        else:
            random_share = self._epsilon.at(steps)
        mentor = self.feedback.mentor if self.feedback else None
        return Exploration(self._q_actor(), random_share, mentor, 1 - self.rl_importance)

    def _noise_target(self) -> float:
        """By default, the KL divergence of epsilon-greedy from greedy, for an average entry of the action."""
        counts = self.run.actor.choice_counts
        divergences = [-math.log(1 - self.epsilon + self.epsilon / choices) for choices in counts]
        return self.settings.param_noise_target or sum(divergences) / len(counts)

    def _remembering(self) -> Remembering:
        actor = self.run.actor
        return Remembering([(actor.spec, actor.weights)], actor.scaling)

    def _outputs(self, query: Query) -> np.ndarray:
        actor = self._q_actor()
        return actor.spec.trace(actor.weights, actor.scaling, query.rows, self.run.threads, query.memories).outputs

    def _expected_returns(self, query: Query, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        q = self._outputs(query)
        if query.masks.size:
            q = np.where(query.masks, q, -np.inf)
        return np.maximum.reduceat(q, self.run.actor.head.edges[:-1], axis=1).mean(axis=1), memories

    def _estimate_q(self, query: Query, actions: object) -> np.ndarray:
        return q_queries.of_choices(self.run, query, self._outputs(query), actions)

    def q_quantiles(self, observation: object, actions: object = None) -> np.ndarray:
        """As `q_values`, with a last axis for the return's quantiles. Of M, number i has the level (i + 1/2) / M."""
        query = q_queries.query_of(self.run, "q_quantiles", observation)
        return q_queries.of_choices(self.run, query, self.learner.quantiles(query.rows), actions)
