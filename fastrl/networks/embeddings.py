"""TD7's networks: encoders of a state and of a state with an action, and an actor and two critics that read them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.player.rows import RowProgram
from fastrl.networks.forward import forward, unflatten
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.networks.torso import Source, Start, Torso

LEAST_MEAN = 1e-8
CRITICS = 2
Specs = Sequence[NetworkSpec]


def unit_mean_size(x: Tensor) -> Tensor:
    """The paper's AvgL1Norm: each row over the mean of its absolute values."""
    return x * (1 / tf.maximum(tf.reduce_mean(tf.abs(x), axis=1, keepdims=True), LEAST_MEAN))


def uniform_weights(specs: Specs, rng: np.random.Generator) -> np.ndarray:
    """Of those networks, end to end. Weights and biases lie within 1 / sqrt(a layer's inputs) of 0."""
    flats = [np.zeros(spec.size, np.float32) for spec in specs]
    for spec, flat in zip(specs, flats, strict=True):
        named = spec.named(flat)
        for layer in spec.layers:
            limit = 1 / math.sqrt(layer.shape[0])
            for array in (named[f"{layer.name}/w"], named[f"{layer.name}/b"]):
                array[:] = rng.uniform(-limit, limit, array.shape)
            if layer.normalised:
                named[f"{layer.name}/gain"][:] = 1
    return np.concatenate(flats)


def _apply(spec: NetworkSpec, flat: Tensor, *inputs: Tensor) -> Tensor:
    return forward(spec, unflatten(spec, flat), inputs)


def _predict(spec: NetworkSpec, flat: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    return spec.predict(flat, InputScaling.identity(spec.inputs), np.hstack(inputs, dtype=np.float32), 1)


def _predict_unit(spec: NetworkSpec, flat: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    x = _predict(spec, flat, *inputs)
    return x / np.maximum(np.abs(x).mean(axis=1, keepdims=True), LEAST_MEAN)


@dataclasses.dataclass(frozen=True)
class _ActorInputs:
    """What the actor's hidden layers read, from a flat vector of both networks."""

    state_encoder: NetworkSpec
    actor_input: NetworkSpec

    def __call__(self, flat: Tensor, inputs: Tensor) -> Tensor:
        encoder, own = tf.split(flat, [self.state_encoder.size, self.actor_input.size])
        parts = _apply(self.actor_input, own, inputs), _apply(self.state_encoder, encoder, inputs)
        return tf.concat([unit_mean_size(part) for part in parts], axis=1)


@dataclasses.dataclass(frozen=True)
class EmbeddingNetworks:
    """The flat vectors `encoders`, `actor` and `critics` each hold the networks that their `_specs` list."""

    state_encoder: NetworkSpec  # the paper's f
    pair_encoder: NetworkSpec  # and its g
    actor_input: NetworkSpec
    actor: NetworkSpec
    critic_input: NetworkSpec
    critic: NetworkSpec

    @classmethod
    def like(
        cls, policy: NetworkSpec, size: int, encoder_hidden: tuple[int, ...], critic_hidden: tuple[int, ...]
    ) -> "EmbeddingNetworks":
        """With the inputs, layers and outputs of a plain deterministic `policy`, and embeddings of that `size`."""
        inputs = policy.inputs
        actions = policy.outputs
        norm = policy.layer_norm
        return cls(
            state_encoder=NetworkSpec(inputs, encoder_hidden, size, "elu", layer_norm=norm),
            pair_encoder=NetworkSpec(size + actions, encoder_hidden, size, "elu", layer_norm=norm),
            actor_input=NetworkSpec(inputs, (), size, "elu"),
            actor=NetworkSpec(2 * size, policy.hidden, actions, policy.activation, layer_norm=norm),
            critic_input=NetworkSpec(inputs + actions, (), size, "elu"),
            critic=NetworkSpec(3 * size, critic_hidden, 1, "elu", layer_norm=norm),
        )

    @property
    def encoder_specs(self) -> Specs:
        return self.state_encoder, self.pair_encoder

    @property
    def actor_specs(self) -> Specs:
        return self.actor_input, self.actor

    @property
    def critic_specs(self) -> Specs:
        return (self.critic_input, self.critic) * CRITICS

    def _encoders(self, encoders: Tensor) -> list[Tensor]:
        return tf.split(encoders, [spec.size for spec in self.encoder_specs])

    def embed(self, encoders: Tensor, inputs: Tensor) -> Tensor:
        return unit_mean_size(_apply(self.state_encoder, self._encoders(encoders)[0], inputs))

    def embed_pair(self, encoders: Tensor, embedding: Tensor, actions: Tensor) -> Tensor:
        return _apply(self.pair_encoder, self._encoders(encoders)[1], embedding, actions)

    def action(self, actor: Tensor, inputs: Tensor, embedding: Tensor) -> Tensor:
        first, rest = tf.split(actor, [spec.size for spec in self.actor_specs])
        return tf.tanh(_apply(self.actor, rest, unit_mean_size(_apply(self.actor_input, first, inputs)), embedding))

    def q(self, critics: Tensor, encoders: Tensor, inputs: Tensor, embedding: Tensor, actions: Tensor) -> list[Tensor]:
        """Each critic's estimates, of shape (rows,)."""
        pair = self.embed_pair(encoders, embedding, actions)
        flats = tf.split(critics, [spec.size for spec in self.critic_specs])
        estimates = []
        for first, rest in zip(flats[::2], flats[1::2], strict=True):
            direct = unit_mean_size(_apply(self.critic_input, first, inputs, actions))
            estimates.append(_apply(self.critic, rest, direct, pair, embedding)[:, 0])
        return estimates

    def least_q(self, critics: np.ndarray, encoders: np.ndarray, inputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The lesser of `q`, without TensorFlow."""
        of_states, of_pairs = np.split(encoders, [self.state_encoder.size])
        embedding = _predict_unit(self.state_encoder, of_states, inputs)
        pair = _predict(self.pair_encoder, of_pairs, embedding, actions)
        estimates = []
        for own in critics.reshape(CRITICS, -1):
            first, rest = np.split(own, [self.critic_input.size])
            direct = _predict_unit(self.critic_input, first, inputs, actions)
            estimates.append(_predict(self.critic, rest, direct, pair, embedding)[:, 0])
        return np.min(estimates, axis=0)

    def torso(self, program: RowProgram | None = None) -> Torso:
        """For a policy with the state encoder's weights and then the actor's. A stored `program` spares a trace."""
        named = {"encoder": self.state_encoder, "input": self.actor_input}
        shapes = tuple((f"{name}/{key}", shape) for name, spec in named.items() for key, shape in spec.shapes.items())
        size = self.state_encoder.size + self.actor_input.size
        inputs = self.state_encoder.inputs
        function = _ActorInputs(self.state_encoder, self.actor_input)
        program = program or RowProgram.lowered(function, size, inputs)
        if (program.inputs.size, program.weights.size, program.outputs.size) != (inputs, size, self.actor.inputs):
            raise ValueError("the stored policy's encoder does not have the sizes that the settings name")

        def graph(weights: dict[str, Tensor], rows: Tensor) -> Tensor:
            return function(tf.concat([tf.reshape(weights[name], [-1]) for name, _ in shapes], axis=0), rows)

        source = Source(function, graph, (Start(),) * len(shapes))
        return Torso(inputs, self.actor.inputs, shapes, chain=None, program=program, source=source)
