"""The reward source that recognises a policy's code from what it does."""

import numpy as np
from gymnasium import spaces

from fastrl._base import seeds
from fastrl._base.treefile import Tree
from fastrl.algorithms.core.schedules import Schedule
from fastrl.algorithms.imitation.pairs import Pairs
from fastrl.algorithms.imitation.settings import RecognitionSettings
from fastrl.arrays import sigmoid, softmax
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.policies.distributions import Gaussian
from fastrl.rewards.fitting import Fitted
from fastrl.rewards.source import Context, RewardSource
from fastrl.rewards.steps import Steps
from fastrl.storage.history import Metrics

BETAS = {"beta1": 0.5, "beta2": 0.9}
# The reward is a density, which the floor keeps below 1.8 for each entry of the code.
LOG_STD_RANGE = (-1.5, 1.5)


class Recognition(RewardSource):
    """q(code | observation, action), where the code is in extras["latents"]. The reward is q, not its logarithm."""

    name = "recognition"

    def __init__(self, chosen: RecognitionSettings, code_space: spaces.Space, scale: Schedule) -> None:
        self._chosen, self._gaussian = chosen, isinstance(code_space, spaces.Box)
        self._outputs = spaces.flatdim(code_space) * (1 + self._gaussian)
        self.scale, self.normalize = scale, chosen.normalize_learned_rewards
        self.paused = False

    def start(self, context: Context) -> None:
        chosen, self._context = self._chosen, context
        self._pairs = Pairs(context, chosen.normalize_critic_observations, chosen.action_normalization)
        self._spec = NetworkSpec(sum(self._pairs.sizes), chosen.recognition_hidden, self._outputs, "relu")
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
        outputs, codes = self._predict(steps.observations, steps.actions), steps.extras["latents"]
        if not self._gaussian:
            return (softmax(outputs) * codes).sum(axis=1)
        (low, high), (mean, raw) = LOG_STD_RANGE, np.split(outputs, 2, axis=1)
        return np.exp(Gaussian(mean, low + (high - low) * sigmoid(raw)).log_prob(codes))

    def train(self, steps: Steps) -> Metrics:
        from fastrl.graphs.imitation import RecognitionLoss

        if self.paused:
            return {}
        chosen, rows = self._chosen, self._pairs.rows(steps.observations, steps.actions)
        self._pairs.stats.update(rows)
        return self._fitted.fit(
            RecognitionLoss(self._spec, LOG_STD_RANGE if self._gaussian else None),
            self._pairs.scaled(rows),
            self._as_given,
            {"codes": steps.extras["latents"]},
            seeds.generator(self._context.seed, "recognition minibatches", self._fitted.updates),
            rate=chosen.recognition_learning_rate,
            batch_size=chosen.recognition_batch_size,
            epochs=chosen.recognition_epochs,
            knobs=BETAS,
        )

    def state_dict(self) -> Tree:
        return {"network": self._fitted.state_dict(), "inputs": self._pairs.stats.state_dict()}

    def load_state_dict(self, state: Tree) -> None:
        self._fitted.load_state_dict(state["network"])
        self._pairs.stats.load_state_dict(state["inputs"])
