"""InfoGAIL (Li, Song and Ermon 2017, arXiv 1703.08840): GAIL with a code that tells the expert's modes apart."""

import dataclasses
import functools
from typing import Protocol

import numpy as np
from gymnasium import spaces

from fastrl._base import seeds
from fastrl._base.schedules import Schedule
from fastrl._base.treefile import Tree
from fastrl.algorithms.gail import GAIL, Critic, ImitationSettings
from fastrl.algorithms.npo import chosen_optimization
from fastrl.arrays import sigmoid, softmax
from fastrl.envs.spaces import ActionCodec, ObservationCodec
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.distributions import Choices, Gaussian
from fastrl.networks.forward import forward, unflatten
from fastrl.networks.spec import InputScaling, NetworkSpec, check_hidden
from fastrl.options.cloning import Cloning
from fastrl.options.codes import Codes, coded_policy_of, initial_levels
from fastrl.options.reward_sources import Rewards, trained_sources
from fastrl.policies import distributions
from fastrl.policies.coded import MAX_CODES, MAX_INTERVAL, CodedPolicy
from fastrl.policies.policy import Policy
from fastrl.rewards.fitting import Fitted, padded_table
from fastrl.rewards.pairs import Pairs
from fastrl.rewards.source import Context, RewardSource
from fastrl.rewards.steps import Steps
from fastrl.storage.history import Metrics
from fastrl.training import fields as f
from fastrl.training.agent import Agent
from fastrl.training.demonstrations import expert_steps_of
from fastrl.training.fields import same_as, setting
from fastrl.training.periodic_evaluation import Task
from fastrl.training.policy_gradient import learn_from
from fastrl.training.run import Run
from fastrl.training.sampling import Collector
from fastrl.updates.descent import adam_scalars
from fastrl.updates.losses import Loss
from fastrl.updates.tables import Minibatch

MAX_EVALUATED_CODES = 32
BETAS = (0.5, 0.9)
# The reward is a density, which the floor keeps below 1.8 for each entry of the code.
MIN_LOG_STD = -1.5
MAX_LOG_STD = 1.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class CodedSettings(ImitationSettings):
    """What InfoGAIL and HGAIL have."""

    # Lower than GAIL's. The published scores of both were measured at this rate.
    learning_rate: Schedule = same_as(ImitationSettings, "learning_rate", 3e-4)
    recognition_scale: Schedule = setting(
        1.0, f.schedule, "The weight of the recognition reward, q(code | observation, action).", change=f.ANY_TIME
    )
    recognition_hidden: tuple[int, ...] = setting(
        (32, 32),
        check_hidden,
        "The sizes of the ReLU layers of the recognition model, which infers the code from a step.",
    )
    recognition_learning_rate: float = setting(
        1e-3, f.positive, "The learning rate of the recognition model.", change=f.ANY_TIME
    )
    recognition_epochs: int = setting(
        2,
        f.iterations,
        "The number of passes that the recognition model makes over each iteration's steps.",
        change=f.ANY_TIME,
    )
    recognition_batch_size: int = setting(
        256, f.count, "The largest number of steps in a minibatch of the recognition model.", change=f.ANY_TIME
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class InfoGAILSettings(CodedSettings):
    codes: int = setting(
        2,
        functools.partial(f.count, maximum=MAX_CODES),
        "The number of categorical codes, or the length of a Gaussian code.",
    )
    code_distribution: str = setting(
        "categorical",
        f.one_of(("categorical", "gaussian")),
        "The distribution of the codes: categorical (uniform) or gaussian (standard normal).",
    )
    code_interval: int | None = setting(
        None,
        f.optional(functools.partial(f.count, maximum=MAX_INTERVAL)),
        "The number of steps after which a new code is drawn. None means once in each episode.",
    )


@dataclasses.dataclass(frozen=True)
class RecognitionLoss:
    """-log q of the batch's `codes`, which are one-hot or Gaussian (eq. 2)."""

    spec: NetworkSpec
    gaussian: bool

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: None) -> Loss:
        outputs = forward(self.spec, unflatten(self.spec, weights), batch.inputs)
        if self.gaussian:
            mean, raw = tf.split(outputs, 2, axis=1)
            log_q = Gaussian(mean, MIN_LOG_STD + (MAX_LOG_STD - MIN_LOG_STD) * tf.sigmoid(raw)).log_prob(batch.codes)
        else:
            log_q = tf.reduce_sum(Choices(outputs, (self.spec.outputs,)).log_probs[:, 0] * batch.codes, axis=1)
        loss = -batch.mean(log_q)
        return Loss.of(loss, loss=loss)


class Recognition(RewardSource):
    """q(code | observation, action), where the code is in extras["latents"]. The reward is q, not its logarithm."""

    name = "recognition"

    def __init__(self, settings: CodedSettings, code_space: spaces.Space, scale: Schedule) -> None:
        self.follow(settings, scale)
        self._gaussian = isinstance(code_space, spaces.Box)
        self._outputs = spaces.flatdim(code_space) * (1 + self._gaussian)
        self.normalize = settings.normalize_learned_rewards
        self.paused = False

    def follow(self, settings: CodedSettings, scale: Schedule) -> None:
        self._settings = settings
        self.scale = scale

    def start(self, context: Context) -> None:
        settings = self._settings
        self._context = context
        self._pairs = Pairs(context, settings.normalize_critic_observations, settings.action_normalization)
        self._spec = NetworkSpec(sum(self._pairs.sizes), settings.recognition_hidden, self._outputs, "relu")
        self._as_given = InputScaling.identity(self._spec.inputs)
        self._fitted = Fitted(self._spec.initial_weights(seeds.generator(context.seed, "recognition weights"), 0.01))

    def _predict(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs = self._pairs.scaled(self._pairs.rows(observations, actions))
        return self._spec.predict(self._fitted.weights, self._as_given, inputs, self._context.threads)

    def recognize(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """For each flat row, the probabilities of a categorical code or the mean of a Gaussian one."""
        outputs = self._predict(observations, actions)
        return outputs[:, : self._outputs // 2] if self._gaussian else softmax(outputs)

    def score(self, steps: Steps) -> np.ndarray:
        outputs = self._predict(steps.observations, steps.actions)
        codes = steps.extras["latents"]
        if not self._gaussian:
            return (softmax(outputs) * codes).sum(axis=1)
        mean, raw = np.split(outputs, 2, axis=1)
        log_std = MIN_LOG_STD + (MAX_LOG_STD - MIN_LOG_STD) * sigmoid(raw)
        return np.exp(distributions.Gaussian(mean, log_std).log_prob(codes))

    def train(self, steps: Steps) -> Metrics:
        if self.paused:
            return {}
        settings = self._settings
        rows = self._pairs.rows(steps.observations, steps.actions)
        self._pairs.stats.update(rows)
        table = padded_table(self._pairs.scaled(rows), self._as_given, {"codes": steps.extras["latents"]})
        rng = seeds.generator(self._context.seed, "recognition minibatches", self._fitted.updates)
        return self._fitted.fit(
            self._context.runner,
            RecognitionLoss(self._spec, self._gaussian),
            table,
            table.shuffled(rng, settings.recognition_batch_size, settings.recognition_epochs),
            adam_scalars(settings.recognition_learning_rate, None, BETAS),
        )

    def state_dict(self) -> Tree:
        return {"network": self._fitted.state_dict(), "inputs": self._pairs.stats.state_dict()}

    def load_state_dict(self, state: Tree) -> None:
        self._fitted.load_state_dict(state["network"])
        self._pairs.stats.load_state_dict(state["inputs"])


class _Recognizing(Protocol):
    run: Run
    rewards: Rewards


def recognize(self: _Recognizing, observations: object, actions: object) -> np.ndarray:
    """The recognition model's guess at the code behind one step or a batch of them: the probability of each
    categorical code, or the mean of a Gaussian one."""
    if not isinstance(model := self.rewards.sources.get(Recognition.name), Recognition):
        raise ValueError("this agent has no recognition model, since its recognition_scale is 0")
    codec = ObservationCodec(self.run.policy.observation_space)
    shape = codec.batch_shape(observations)
    rows = codec.encode(observations, shape)
    taken = ActionCodec(self.run.policy.action_space).encode(actions, shape)
    if not (len(rows) and np.isfinite(rows).all()):
        raise ValueError("observations must be finite, and at least one")
    return model.recognize(rows, taken).reshape(*shape, -1)


def _prior(settings: InfoGAILSettings, observation_space: spaces.Space) -> Policy:
    """With no weights, it draws uniformly or from the standard Gaussian whatever it sees."""
    categorical = settings.code_distribution == "categorical"
    space = spaces.Discrete(settings.codes) if categorical else spaces.Box(-np.inf, np.inf, (settings.codes,))
    prior = Policy(observation_space, space, hidden=(), initial_log_std=0.0)
    return prior.with_weights(np.zeros_like(prior.weights))


@GAIL.register
class InfoGAIL(Agent[InfoGAILSettings]):
    """GAIL with a random code, and a reward for acting so that the code can be recognised.

    That reward is logged as `reward/recognition`. It is positive, so it favours long episodes. A code can come to mean
    different modes in different places. Where the modes show in the actions, a linear model (`recognition_hidden=()`)
    works against that.

    Given no code, the policy draws one when it samples, and otherwise takes the first code or zeros. `fastrl eval`
    scores each of up to 32 categorical codes. A Gaussian code is given on the command line as in `--code 0.5,-1`.
    """

    name = "infogail"
    settings_class = InfoGAILSettings
    uses_clusters = False
    restored_arguments = GAIL.restored_arguments
    reward_sources = property(trained_sources)
    recognize = recognize

    @property
    def policy(self) -> CodedPolicy:
        return coded_policy_of(self.run)

    def build(self, run: Run[InfoGAILSettings]) -> None:
        settings = run.settings
        collector = Collector(run, stepped=True)
        prior = _prior(settings, run.envs.spaces[0])
        initial_levels(run, prior.action_space)  # Only its check matters, since the prior is fixed.
        codes = Codes(run, collector, [prior], [settings.code_interval], learns=lambda level, _: level == 0)
        self.codes = run.learned.add(codes)
        expert = expert_steps_of(run, type(self).__name__)
        self.cloning = run.learned.add(Cloning(run, expert, codes.with_random_codes))
        critic = Critic(settings, expert, settings.gamma, settings.critic_scale)
        recognition = Recognition(settings, prior.action_space, settings.recognition_scale)
        self.rewards = Rewards(run, [critic, recognition], codes.size)
        self.rewards.keep_in_step(lambda: critic.follow(run.settings, run.settings.gamma, run.settings.critic_scale))
        self.rewards.keep_in_step(lambda: recognition.follow(run.settings, run.settings.recognition_scale))
        self.optimization = chosen_optimization(run, run, run.learned)
        run.add(self.optimization.advantages, "reward_scaler")

    def iterate(self, run: Run[InfoGAILSettings]) -> Metrics:
        cloning = self.cloning.clone_if_due()
        return learn_from(run, self.codes.collect().rollout, self.rewards, self.optimization) | cloning

    def tasks(self, run: Run[InfoGAILSettings]) -> list[Task]:
        """Evaluations play each of a few categorical codes, where the policy alone would always take the first."""
        if run.settings.code_distribution != "categorical" or run.settings.codes > MAX_EVALUATED_CODES:
            return []
        return [(self.policy.with_code(code), run.env, run.source.kwargs) for code in range(run.settings.codes)]
