"""The two networks that map to a latent skill: from a task, and from a window of observations."""

import dataclasses

import numpy as np

from fastrl._base.buffers import frozen
from fastrl._base.treefile import Tree
from fastrl._ext.heads import MAX_LOG_STD, MIN_LOG_STD
from fastrl._ext.rollout import Batch
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.distributions import Distribution, Gaussian
from fastrl.networks.forward import Past, forward, unflatten
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.policies import distributions
from fastrl.rollouts.records import sequence_starts, trace_batch
from fastrl.storage.history import Metrics
from fastrl.training.baselines import AdamFit, BaselineSettings
from fastrl.training.run import Run
from fastrl.training.settings import MemorySettings
from fastrl.updates.divergence import measure_kl
from fastrl.updates.losses import Loss
from fastrl.updates.models import outputs_of
from fastrl.updates.tables import Minibatch, Table


def gaussian_of(outputs: np.ndarray) -> distributions.Gaussian:
    """From a network's means and log deviations."""
    mean, log_std = np.split(outputs, 2, axis=-1)
    return distributions.Gaussian(mean, log_std.clip(MIN_LOG_STD, MAX_LOG_STD))


def traced_gaussian(outputs: Tensor) -> Gaussian:
    """The same inside a step."""
    mean, log_std = tf.split(outputs, 2, axis=1)
    return Gaussian(mean, tf.clip_by_value(log_std, MIN_LOG_STD, MAX_LOG_STD))


# For each task, the numbers of the words that describe it.
Descriptions = tuple[tuple[int, ...], ...]


def encoder_outputs(spec: NetworkSpec, weights: Tensor, descriptions: Descriptions) -> Tensor:
    """Inside a step: a recurrent encoder's outputs after the last word of each description."""
    length = max(map(len, descriptions))
    words = np.zeros((length, len(descriptions), spec.inputs), np.float32)
    starts = np.ones(words.shape[:2], np.float32)
    for task, description in enumerate(descriptions):  # They all end together.
        first = length - len(description)
        words[np.arange(first, length), task, description] = 1
        starts[first + 1 :, task] = 0
    past = Past(tf.constant(starts), tf.zeros((starts.size, spec.memory_size)))
    outputs = forward(spec, unflatten(spec, weights), tf.constant(words.reshape(starts.size, -1)), past)
    return outputs[-len(descriptions) :]


class Encoder:
    """p(latent | task). It reads the one-hot words of a task's description. The policy's learner moves its weights."""

    def __init__(self, spec: NetworkSpec, descriptions: Descriptions, log_std: float, rng: np.random.Generator) -> None:
        self.spec = spec
        self.descriptions = descriptions
        self.weights = spec.initial_weights(rng, 1.0)
        parts = spec.named(self.weights)
        parts["out/w"][:, spec.outputs // 2 :] = 0
        parts["out/b"][spec.outputs // 2 :] = log_std

    def distribution(self, descriptions: Descriptions | None = None) -> distributions.Gaussian:
        """With a row for each description, by default the tasks' own."""
        descriptions = descriptions or self.descriptions
        spec = self.spec
        words = np.eye(spec.inputs, dtype=np.float32)[np.concatenate(descriptions)]
        follows = np.concatenate([np.arange(len(description)) > 0 for description in descriptions])
        outputs = spec.trace(self.weights, InputScaling.identity(spec.inputs), words, 1, None, follows).outputs
        return gaussian_of(outputs[np.append(~follows[1:], True)])

    def state_dict(self) -> Tree:
        return {"encoder_weights": self.weights}

    def load_state_dict(self, state: Tree) -> None:
        self.weights = state["encoder_weights"]


def forward_windows(observations: np.ndarray, lengths: np.ndarray, window: int) -> np.ndarray:
    """For (T, N, D) episodes, each observation joined with those after it. An episode's last one repeats."""
    steps, episodes, _ = observations.shape
    times = np.minimum(np.arange(steps)[:, None, None] + np.arange(window), lengths[:, None] - 1)
    return observations[times, np.arange(episodes)[:, None]].reshape(steps, episodes, -1)


@dataclasses.dataclass(frozen=True)
class InferenceLoss:
    """-mean(gamma^t log q(latent | window))"""

    spec: NetworkSpec

    def distributions(self, weights: Tensor, batch: Minibatch) -> dict[str, Distribution]:
        return {"inference_": traced_gaussian(outputs_of(self.spec, unflatten(self.spec, weights), batch))}

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: None) -> Loss:
        (latents,) = self.distributions(weights, batch).values()
        loss = -batch.mean(batch.discounts * latents.log_prob(batch.latents))
        return Loss.of(loss, inference_loss=loss)


class InferenceNetwork:
    """q(latent | `window` consecutive observations)"""

    def __init__(self, run: Run, spec: NetworkSpec, window: int, rng: np.random.Generator) -> None:
        self._run = run
        self._window = window
        self._adam = AdamFit(run, run, "inference", spec.size)
        self.spec = spec
        self.weights = spec.initial_weights(rng, 0.01)

    def inputs(self, observations: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, InputScaling]:
        """The windows and their scaling. Whatever follows the task's own observation in a row is left out."""
        size = self.spec.inputs // self._window
        own = self._run.actor.scaling
        shift = frozen(np.tile(own.shift[:size], self._window), np.float32)
        scale = frozen(np.tile(own.scale[:size], self._window), np.float32)
        windows = forward_windows(observations[..., :size].astype(np.float32), lengths, self._window)
        return np.ascontiguousarray(windows), InputScaling(shift, scale, own.clip)

    def log_probs(self, batch: Batch, latents: np.ndarray) -> np.ndarray:
        """log q of each episode's latent at each of its steps."""
        windows, scaling = self.inputs(batch.observations, batch.valid.sum(axis=0))
        return gaussian_of(trace_batch(self.spec, self.weights, scaling, windows, batch).outputs).log_prob(latents)

    def infer(self, episode: np.ndarray) -> np.ndarray:
        """The mean latent at each of one episode's flat observations."""
        windows, scaling = self.inputs(episode[:, None], np.array([len(episode)]))
        follows = np.ones(len(episode), bool)
        return gaussian_of(self.spec.trace(self.weights, scaling, windows[:, 0], 1, None, follows).outputs).mean

    def fit(self, batch: Batch, latents: np.ndarray) -> Metrics:
        run = self._run
        old = self.weights
        windows, scaling = self.inputs(batch.observations, batch.valid.sum(axis=0))
        columns = {
            "latents": np.broadcast_to(latents, (len(windows), *latents.shape)),
            "discounts": run.settings_of(BaselineSettings).gamma ** batch.episode_steps,
        }
        length = None
        if self.spec.recurrent:
            columns["memories"] = trace_batch(self.spec, old, scaling, windows, batch).memories
            columns["starts"] = sequence_starts(batch)
            length = run.settings_of(MemorySettings).sequence_length
        table = Table(windows, scaling, batch.valid, columns, length)
        loss = InferenceLoss(self.spec)
        self.weights, metrics = self._adam.fit(loss, table, old)
        return metrics | measure_kl(run.runner, loss, table, old, self.weights)

    def state_dict(self) -> Tree:
        return {"inference_weights": self.weights, **self._adam.state_dict()}

    def load_state_dict(self, state: Tree) -> None:
        self.weights = state["inference_weights"]
        self._adam.load_state_dict(state)
