"""The task encoder and the inference network of TENPO."""

import dataclasses
from typing import Any

from fastrl._ext.heads import MAX_LOG_STD, MIN_LOG_STD
from fastrl.graphs.distributions import Choices, Gaussian
from fastrl.graphs.networks import Tensor, forward, unflatten
from fastrl.graphs.npo import PolicyModel, outputs_of
from fastrl.graphs.runtime import tf
from fastrl.graphs.tables import Knobs, Rows, mean
from fastrl.networks.spec import NetworkSpec


def _gaussian(outputs: Tensor) -> Gaussian:
    centre, log_std = tf.split(outputs, 2, axis=1)
    return Gaussian(centre, tf.clip_by_value(log_std, MIN_LOG_STD, MAX_LOG_STD))


@dataclasses.dataclass(frozen=True)
class LatentPolicyModel(PolicyModel):
    """A policy whose last inputs are a latent. The encoder's weights follow its own in the flat vector."""

    encoder: NetworkSpec

    @property
    def size(self) -> int:
        return self.spec.size + self.encoder.size

    @property
    def parts(self) -> tuple[str, ...]:
        return "", "encoder_"

    def latents(self, flat: Tensor, rows: Rows) -> Gaussian:
        return _gaussian(forward(self.encoder, unflatten(self.encoder, flat[self.spec.size :]), rows["tasks"]))

    def actions(self, flat: Tensor, rows: Rows) -> tuple[Gaussian | Choices, Tensor]:
        # Made again from the episode's own noise, the latent carries the gradient to the encoder.
        latents = self.latents(flat, rows)
        latent = latents.mean + tf.exp(latents.log_std) * rows["latent_noise"]
        inputs = tf.concat([rows["inputs"][:, : -latent.shape[1]], latent], axis=1)
        return super().actions(flat[: self.spec.size], rows | {"inputs": inputs})

    def distributions(self, flat: Tensor, rows: Rows) -> list[Any]:
        return [self.actions(flat, rows)[0], self.latents(flat, rows)]

    def penalty(self, flat: Tensor, rows: Rows, knobs: Knobs) -> Tensor:
        return -knobs["encoder_entropy_coef"] * mean(self.latents(flat, rows).entropy(), rows)


@dataclasses.dataclass(frozen=True)
class Inference:
    """-mean(gamma^t log q(latent | window))"""

    spec: NetworkSpec
    figures = ("inference_loss",)
    parts = ("inference_",)
    convolutional = False

    def distributions(self, flat: Tensor, rows: Rows) -> list[Any]:
        return [_gaussian(outputs_of(self.spec, unflatten(self.spec, flat), rows))]

    def loss(self, flat: Tensor, rows: Rows, knobs: Knobs) -> tuple[Tensor, list[Tensor]]:
        loss = -mean(rows["discounts"] * self.distributions(flat, rows)[0].log_prob(rows["latents"]), rows)
        return loss, [loss]
