"""TENPO's inference network q(latent | window of observations)."""

import dataclasses

import numpy as np

from fastrl._base import seeds
from fastrl._base.buffers import frozen
from fastrl._base.treefile import Tree
from fastrl._ext.heads import MAX_LOG_STD, MIN_LOG_STD
from fastrl._ext.rollout import Batch
from fastrl.algorithms.on_policy.settings import BaselineSettings
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.policies.distributions import Gaussian
from fastrl.rollouts.records import sequence_starts, trace_batch
from fastrl.storage.history import Metrics


def gaussian_of(outputs: np.ndarray) -> Gaussian:
    """From a network's means and log deviations."""
    mean, log_std = np.split(outputs, 2, axis=-1)
    return Gaussian(mean, log_std.clip(MIN_LOG_STD, MAX_LOG_STD))


def forward_windows(observations: np.ndarray, lengths: np.ndarray, window: int) -> np.ndarray:
    """For (T, N, D) episodes, each observation joined with those after it. An episode's last one repeats."""
    steps, episodes, _ = observations.shape
    times = np.minimum(np.arange(steps)[:, None, None] + np.arange(window), lengths[:, None] - 1)
    return observations[times, np.arange(episodes)[:, None]].reshape(steps, episodes, -1)


@dataclasses.dataclass(frozen=True, eq=False)
class InferenceNetwork:
    """Its weights and optimiser live in the `state` that it is given."""

    spec: NetworkSpec
    window: int

    def initial_state(self, rng: np.random.Generator) -> Tree:
        weights, moments = self.spec.initial_weights(rng, 0.01), np.zeros((2, self.spec.size), np.float32)
        return {"inference_weights": weights, "inference_adam": moments, "inference_updates": 0}

    def inputs(
        self, observations: np.ndarray, lengths: np.ndarray, scaling: InputScaling
    ) -> tuple[np.ndarray, InputScaling]:
        """The windows and their scaling. Whatever follows the task's own observation in a row is left out."""
        size = self.spec.inputs // self.window
        shift, scale = (
            frozen(np.tile(part[:size], self.window), np.float32) for part in (scaling.shift, scaling.scale)
        )
        windows = forward_windows(observations[..., :size].astype(np.float32), lengths, self.window)
        return np.ascontiguousarray(windows), InputScaling(shift, scale, scaling.clip)

    def log_probs(self, state: Tree, batch: Batch, scaling: InputScaling, latents: np.ndarray) -> np.ndarray:
        """log q of each episode's latent at each of its steps."""
        windows, scaling = self.inputs(batch.observations, batch.valid.sum(axis=0), scaling)
        return gaussian_of(
            trace_batch(self.spec, state["inference_weights"], scaling, windows, batch).outputs
        ).log_prob(latents)

    def fit(
        self,
        state: Tree,
        batch: Batch,
        scaling: InputScaling,
        latents: np.ndarray,
        chosen: BaselineSettings,
        rate: float,
    ) -> Metrics:
        from fastrl.algorithms.on_policy.updates import measure_kl
        from fastrl.graphs.descent import Adam
        from fastrl.graphs.tables import Table
        from fastrl.graphs.tenpo import Inference

        windows, scaling = self.inputs(batch.observations, batch.valid.sum(axis=0), scaling)
        old, objective = state["inference_weights"], Inference(self.spec)
        columns = {
            "latents": np.broadcast_to(latents, (len(windows), *latents.shape)),
            "discounts": chosen.gamma**batch.episode_steps,
        }
        if self.spec.recurrent:
            memories = trace_batch(self.spec, old, scaling, windows, batch).memories
            columns |= {"memories": memories, "starts": sequence_starts(batch)}
        table = Table(windows, scaling, batch.valid, columns, chosen.sequence_length if self.spec.recurrent else None)
        adam = Adam(state["inference_adam"], state["inference_updates"], rate, chosen.max_grad_norm)
        order = table.shuffled(
            seeds.generator(chosen.seed, "inference minibatches", adam.updates), chosen.batch_size, chosen.epochs
        )
        new, metrics = adam.descend(objective, table, old, {}, order)
        state |= {"inference_weights": new, "inference_adam": adam.moments, "inference_updates": adam.updates}
        return {"inference_loss": metrics["inference_loss"], **measure_kl(objective, table, old, new)}
