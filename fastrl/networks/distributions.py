"""Likelihood, entropy and KL divergence of the kernel's samples."""

import math
from collections.abc import Sequence

from fastrl.graphs.library import Tensor, tf
from fastrl.networks.forward import Weights

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
# Its probability is exactly 0, and unlike -inf it gives no NaN when multiplied by that.
_IMPOSSIBLE = -1e30
# A further group of choices costs about as much as this many columns of padding.
_MAX_PADDING = 32


class Gaussian:
    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std
        self.entries = mean.shape[-1]

    def log_prob(self, samples: Tensor) -> Tensor:
        noise = (samples - self.mean) * tf.exp(-self.log_std)
        return -tf.reduce_sum(0.5 * tf.square(noise) + self.log_std + _HALF_LOG_TAU, axis=-1)

    def entropy(self) -> Tensor:
        return tf.reduce_sum(tf.broadcast_to(self.log_std + 0.5 + _HALF_LOG_TAU, self.mean.shape), axis=-1)

    def parameters(self) -> list[Tensor]:
        return [self.mean, self.log_std]

    def fisher(self, changes: list[Tensor], weights: Tensor) -> list[Tensor]:
        """The weighted Fisher matrix of the `parameters`, times changes of them."""
        shares = weights[:, None] if self.log_std.shape.rank > 1 else tf.reduce_sum(weights)
        return [changes[0] * tf.exp(-2 * self.log_std) * weights[:, None], 2 * changes[1] * shares]

    def kl(self, other: "Gaussian") -> Tensor:
        """KL(self || other)."""
        shrink = self.log_std - other.log_std
        gap = (self.mean - other.mean) * tf.exp(-other.log_std)
        return tf.reduce_sum(0.5 * (tf.math.expm1(2 * shrink) + tf.square(gap)) - shrink, axis=-1)


class Choices:
    """Independent categorical choices, among counts[i] consecutive outputs each."""

    def __init__(self, outputs: Tensor, counts: tuple[int, ...]) -> None:
        self.entries = len(counts)
        self.width = max(counts)
        if min(counts) < self.width:
            # Padding to a rectangle keeps the graph one size however many choices there are.
            columns = [i * self.width + j for i, count in enumerate(counts) for j in range(count)]
            sources = dict(zip(columns, range(len(columns)), strict=True))
            spread = [sources.get(column, len(columns)) for column in range(len(counts) * self.width)]
            outputs = tf.gather(tf.pad(outputs, [[0, 0], [0, 1]], constant_values=_IMPOSSIBLE), spread, axis=1)
        self.log_probs = tf.nn.log_softmax(tf.reshape(outputs, [-1, len(counts), self.width]))

    def log_prob(self, samples: Tensor) -> Tensor:
        chosen = tf.equal(samples[..., None], tf.range(self.width, dtype=samples.dtype))
        return tf.reduce_sum(tf.where(chosen, self.log_probs, tf.zeros_like(self.log_probs)), axis=(1, 2))

    def entropy(self) -> Tensor:
        return -tf.reduce_sum(tf.exp(self.log_probs) * self.log_probs, axis=(1, 2))

    def parameters(self) -> list[Tensor]:
        return [self.log_probs]

    def fisher(self, changes: list[Tensor], weights: Tensor) -> list[Tensor]:
        """The weighted Fisher matrix of the `parameters`, times changes of them."""
        return [changes[0] * tf.exp(self.log_probs) * weights[:, None, None]]

    def kl(self, other: "Choices") -> Tensor:
        """KL(self || other)."""
        return tf.reduce_sum(tf.exp(self.log_probs) * (self.log_probs - other.log_probs), axis=(1, 2))


class Product:
    """Independent distributions, each over the next few entries of an action."""

    def __init__(self, factors: Sequence[Gaussian | Choices]) -> None:
        self.factors = factors

    def log_prob(self, samples: Tensor) -> Tensor:
        pieces = tf.split(samples, [factor.entries for factor in self.factors], axis=1)
        return tf.add_n([factor.log_prob(piece) for factor, piece in zip(self.factors, pieces, strict=True)])

    def entropy(self) -> Tensor:
        return tf.add_n([factor.entropy() for factor in self.factors])

    def parameters(self) -> list[Tensor]:
        return [parameter for factor in self.factors for parameter in factor.parameters()]

    def fisher(self, changes: list[Tensor], weights: Tensor) -> list[Tensor]:
        """The matrix has a block for each factor."""
        remaining = iter(changes)
        products = []
        for factor in self.factors:
            products += factor.fisher([next(remaining) for _ in factor.parameters()], weights)
        return products

    def kl(self, other: "Product") -> Tensor:
        """KL(self || other)."""
        pairs = zip(self.factors, other.factors, strict=True)
        return tf.add_n([ours.kl(theirs) for ours, theirs in pairs])  # type: ignore[arg-type]


Distribution = Gaussian | Choices | Product


def distribution(
    outputs: Tensor, weights: Weights, counts: tuple[int, ...], masks: Tensor | None = None
) -> Distribution:
    """Entry i of an action has counts[i] outputs. The last entries are Gaussian, one for each log_std."""
    if "log_std" not in weights:
        return masked_choices(outputs, counts, masks)
    log_std = weights["log_std"]
    if not (choices := counts[: -log_std.shape[0]]):
        return Gaussian(outputs, log_std)
    scores, mean = tf.split(outputs, [sum(choices), log_std.shape[0]], axis=1)
    return Product([*grouped_choices(scores, choices, masks), Gaussian(mean, log_std)])


def masked_choices(outputs: Tensor, counts: tuple[int, ...], masks: Tensor | None) -> Choices:
    """`masks` is above 0 for each output that may be chosen. The bins of a Box come last, and have no flags."""
    if masks is not None and (bins := sum(counts) - masks.shape[1]):
        masks = tf.pad(masks, [[0, 0], [0, bins]], constant_values=1)
    return Choices(outputs if masks is None else tf.where(masks > 0, outputs, _IMPOSSIBLE), counts)


def grouped_choices(outputs: Tensor, counts: tuple[int, ...], masks: Tensor | None) -> list[Choices]:
    """In runs of like counts, since each is padded to its largest, and the parts of an action may differ widely."""
    groups = [counts[:1]]
    for count in counts[1:]:
        joined = (*groups[-1], count)
        if len(joined) * max(joined) - sum(joined) <= _MAX_PADDING:
            groups[-1] = joined
        else:
            groups.append((count,))
    allowed = outputs if masks is None else tf.where(masks > 0, outputs, _IMPOSSIBLE)
    pieces = tf.split(allowed, [sum(group) for group in groups], axis=1)
    return [Choices(piece, group) for piece, group in zip(pieces, groups, strict=True)]
