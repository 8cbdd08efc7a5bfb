"""A reward for reaching observations that tell a policy apart from the others of its set."""

import contextlib
import dataclasses
import math
import reprlib
from typing import Any

import numpy as np

from fastrl._base import checks, seeds
from fastrl._base.buffers import frozen
from fastrl._base.states import checked_like
from fastrl._base.treefile import Tree
from fastrl.arrays import RunningStats
from fastrl.envs.spaces import numeric
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.distributions import Choices
from fastrl.networks.encoder import Convolutions, Encoder, check_convolutions
from fastrl.networks.forward import forward, unflatten
from fastrl.networks.spec import InputScaling, NetworkSpec, check_hidden
from fastrl.policies.readings import STANDARDISED
from fastrl.rewards.fitting import INPUT_CLIP, Fitted, Trained, standardising
from fastrl.rewards.source import Context, pixel_scales
from fastrl.rewards.steps import Steps
from fastrl.storage.history import Metrics
from fastrl.updates.losses import Loss
from fastrl.updates.tables import Minibatch

MAX_POLICIES = 1024
SMALLEST_NATURE_IMAGE = 36
NO_LABEL = -1


def check_prior(name: str, value: Any) -> tuple[float, ...]:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = [float(part) for part in value.strip("()[]").split(",")]
    if not isinstance(value, list | tuple | np.ndarray) or np.ndim(value) != 1:
        raise TypeError(f"{name} must be a list with a probability for each policy, got {reprlib.repr(value)}")
    prior = tuple(checks.real(f"each probability in {name}", each, positive=True) for each in value)
    if not math.isclose(sum(prior), 1, abs_tol=1e-6):
        raise ValueError(f"{name} must add up to 1, got {sum(prior):g}")
    return prior


def _newest_frames(context: Context) -> list[np.ndarray]:
    """For each image, its newest frame's columns as (places, channels). The other inputs follow as one place."""
    found = []
    start = 0
    for height, width, channels in context.image_shapes:
        stop = start + height * width * channels
        found.append(np.arange(start, stop).reshape(height * width, context.frame_stack, -1)[:, -1])
        start = stop
    return [*found, np.arange(start, context.observation_size)[None]]


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """Against the column of labels, weighted by that of importance."""

    spec: NetworkSpec

    def __call__(self, weights: Tensor, batch: Minibatch, scalars: None) -> Loss:
        logits = forward(self.spec, unflatten(self.spec, weights), batch.inputs)
        log_prob = Choices(logits, (self.spec.outputs,)).log_prob(batch.labels[:, None])
        error = -batch.mean(log_prob * batch.importance)
        right = tf.equal(tf.cast(tf.argmax(logits, axis=1), logits.dtype), batch.labels)
        return Loss.of(error, loss=error, accuracy=batch.mean(tf.cast(right, logits.dtype) * batch.importance))


@dataclasses.dataclass(kw_only=True, eq=False)
class Diversity(Trained):
    """Scores log q(k | next observation) - log p(k), where k is steps.extras["policies"] and p is the `prior`.

    The classifier q sees each image's newest frame. With `last_rewarded`, it also sees the observation that followed
    the episode's latest reward above 0, or zeros before there is one. Where a step's policy was picked with a chance of
    its own, or q is to learn other labels, pass those to `score` and `train`, or put them among the extras.
    """

    name: str = "diversity"
    policies: int
    prior: tuple[float, ...] | None = None
    last_rewarded: bool = False
    hidden: tuple[int, ...] | None = None
    convolutions: str | Convolutions | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        count = self.policies = checks.integer("policies", self.policies, 2, MAX_POLICIES)
        self._prior = np.array([1 / count] * count if self.prior is None else check_prior("prior", self.prior))
        if len(self._prior) != count:
            raise ValueError(f"the prior must have a probability for each of {count} policies, got {len(self._prior)}")
        if checks.boolean("last_rewarded", self.last_rewarded) and self.trains_first:
            raise ValueError("last_rewarded cannot be combined with trains_first")

    def start(self, context: Context) -> None:
        self._context = context
        copies = 1 + self.last_rewarded
        self._newest = _newest_frames(context)
        self._width = sum(columns.size for columns in self._newest)
        shapes = tuple((h, w, copies * channels // context.frame_stack) for h, w, channels in context.image_shapes)
        large = bool(shapes) and min(min(shape[:2]) for shape in shapes) >= SMALLEST_NATURE_IMAGE
        encoder = None
        if shapes:
            given = ("nature" if large else ()) if self.convolutions is None else self.convolutions
            encoder = Encoder(shapes, check_convolutions("convolutions", given), 0)
        elif self.convolutions is not None:
            raise ValueError("the diversity classifier's convolutions need a policy that sees images as such")
        hidden = ((512, 512) if large else (64, 64)) if self.hidden is None else check_hidden("hidden", self.hidden)
        self._spec = NetworkSpec(copies * self._width, hidden, self.policies, "lrelu", encoder=encoder)
        weights = self._spec.initial_weights(seeds.generator(context.seed, f"{self.name} weights"), 0, orthogonal=True)
        self._spec.named(weights)["out/b"][:] = np.log(self._prior)  # So q starts as p, and the reward as 0.
        self._network = Fitted(weights)
        scales = np.zeros((1, context.observation_size))
        pixels = pixel_scales(context)
        scales[0, : len(pixels)] = pixels
        self._scales = self._side_by_side([self._frames_of(scales)] * copies)[0]
        self._standardised = self._scales == STANDARDISED
        self._stats = RunningStats(int(self._standardised.sum()))
        # For each environment whose episode goes on, its last rewarded frame.
        self._carried: Tree = {
            "envs": np.zeros(0, np.int64),
            "frames": np.zeros((0, self._width), np.float32),
        }

    def _frames_of(self, rows: np.ndarray) -> np.ndarray:
        """With only the newest frame of any stack."""
        return rows.take(np.concatenate(self._newest, axis=None), axis=1)

    def _side_by_side(self, frames: list[np.ndarray]) -> np.ndarray:
        """Rows in which each image has the channels of all those frames."""
        ends = np.cumsum([columns.size for columns in self._newest])[:-1]
        joined = []
        for columns, *parts in zip(self._newest, *(np.split(rows, ends, axis=1) for rows in frames), strict=True):
            channels = np.concatenate([part.reshape(len(part), *columns.shape) for part in parts], axis=2)
            joined.append(channels.reshape(len(channels), len(frames) * columns.size))
        return np.concatenate(joined, axis=1)

    def _last_rewarded(self, steps: Steps, frames: np.ndarray) -> np.ndarray:
        lengths = steps.lengths
        firsts = np.cumsum(lengths) - lengths
        before = np.zeros((len(firsts), frames.shape[1]), frames.dtype)
        carried = dict(zip(self._carried["envs"].tolist(), self._carried["frames"], strict=True))
        for path in np.flatnonzero(steps.episode_steps[firsts] > 0):
            before[path] = carried.get(int(steps.envs[firsts[path]]), 0)
        latest = np.maximum.accumulate(np.where(steps.rewards > 0, np.arange(len(steps)), -1))
        return np.where((latest >= firsts.repeat(lengths))[:, None], frames[latest], before.repeat(lengths, axis=0))

    def _inputs(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """The classifier's rows, and the last rewarded frames among them."""
        frames = self._frames_of(self._rows(steps.next_observations))
        if not self.last_rewarded:
            return frames, frames[:0]
        rewarded = self._last_rewarded(steps, frames)
        return self._side_by_side([frames, rewarded]), rewarded

    def _others(self, rows: np.ndarray) -> np.ndarray:
        return rows.compress(self._standardised, axis=1)

    def _scaling(self, rows: np.ndarray) -> InputScaling:
        shift = np.zeros(len(self._scales))
        scale = 1 / np.where(self._standardised, 1, self._scales)
        shift[self._standardised], scale[self._standardised], _ = standardising(self._stats, self._others(rows))
        return InputScaling(frozen(shift, np.float32), frozen(scale, np.float32), INPUT_CLIP)

    def _labels(self, steps: Steps, labels: Any = None, lowest: int = 0) -> np.ndarray:
        if labels is None and "policies" not in steps.extras:
            raise ValueError(
                'Diversity needs the policy of each step as extras["policies"], as fastrl.Diverse gives it'
            )
        labels = numeric("labels", steps.extras["policies"] if labels is None else labels)
        if labels.shape != (len(steps),) or not np.isin(labels, np.arange(lowest, self.policies)).all():
            raise ValueError(f"labels must be {len(steps)} policies below {self.policies}, got {reprlib.repr(labels)}")
        return labels.astype(np.int64)

    def classify(self, steps: Steps, *, labels: Any = None) -> dict[str, np.ndarray]:
        """For each step: "logits" and "probs" over the policies, and the "prob" and "cross_entropy" of its label.

        The labels are by default the policies that took the steps. Without either, there are only the first two.
        """
        rows = self._inputs(steps)[0]
        logits = self._spec.predict(self._network.weights, self._scaling(rows), rows, self._require_started().threads)
        log_probs = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
        found = {"logits": logits, "probs": np.exp(log_probs)}
        if labels is None and "policies" not in steps.extras:
            return found
        own = log_probs[np.arange(len(rows)), self._labels(steps, labels)]
        return found | {"prob": np.exp(own), "cross_entropy": -own}

    def _chances(self, steps: Steps, policies: np.ndarray, priors: Any) -> np.ndarray:
        """With which each step's policy was picked."""
        priors = steps.extras.get("priors") if priors is None else priors
        if priors is None:
            return self._prior[policies]
        priors = numeric("priors", priors)
        if priors.shape == (len(steps), self.policies):
            if priors.min() < 0 or not np.allclose(priors.sum(axis=1), 1, atol=1e-5):
                raise ValueError(
                    f"each row of priors must be probabilities that add up to 1, got {reprlib.repr(priors)}"
                )
            priors = priors[np.arange(len(steps)), policies]
        if priors.shape != (len(steps),):
            raise ValueError(
                f"priors must have shape ({len(steps)},) or ({len(steps)}, {self.policies}), got {priors.shape}"
            )
        if (wrong := ~((priors > 0) & (priors <= 1))).any():
            raise ValueError(
                f"priors must give each step's policy a chance above 0 and up to 1, got {priors[wrong][0]}"
            )
        return priors

    def score(self, steps: Steps, *, priors: Any = None) -> np.ndarray:
        """`priors`, or extras["priors"], has for each step its policy's chance of being picked, or every policy's."""
        policies = self._labels(steps)
        return -self.classify(steps)["cross_entropy"] - np.log(self._chances(steps, policies, priors))

    def _targets(self, steps: Steps, labels: Any) -> tuple[np.ndarray, np.ndarray]:
        """What q is to say for each step, and the step's weight in the loss."""
        labels = steps.extras.get("labels") if labels is None else labels
        if labels is not None:
            labels = self._labels(steps, labels, lowest=NO_LABEL)
            known = labels != NO_LABEL
            return labels * known, known / max(known.mean(), 1e-9)
        labels = self._labels(steps)
        if "priors" in steps.extras:
            return labels, np.ones(len(labels))
        # As if the policies had been picked by the prior, however many steps each one took.
        return labels, self._prior[labels] * len(labels) / np.bincount(labels)[labels]

    def train(self, steps: Steps, *, labels: Any = None) -> Metrics:
        """On `labels`, or extras["labels"], or else on the policies that acted. A label of -1 leaves its step out."""
        labels, importance = self._targets(steps, labels)
        rows, rewarded = self._inputs(steps)
        self._stats.update(self._others(rows))
        loss = CrossEntropy(self._spec)
        metrics = self._fit(self._network, loss, rows, self._scaling(rows), labels=labels, importance=importance)
        if self.last_rewarded:
            lasts = np.cumsum(steps.lengths) - 1
            lasts = lasts[~(steps.terminated[lasts] | steps.truncated[lasts])]
            self._carried = {"envs": steps.envs[lasts].astype(np.int64), "frames": rewarded[lasts].astype(np.float32)}
        return metrics

    def state_dict(self) -> Tree:
        self._require_started()
        carried = {name: array.copy() for name, array in self._carried.items()}
        return {"network": self._network.state_dict(), "observations": self._stats.state_dict(), "carried": carried}

    def load_state_dict(self, state: Tree) -> None:
        live = self.state_dict()
        count = len(state["carried"]["envs"])
        carried = {name: np.zeros((count, *like.shape[1:]), like.dtype) for name, like in self._carried.items()}
        state = checked_like(live | {"carried": carried}, state, f"the state of {self.name}")
        self._stats.load_state_dict(state["observations"])
        self._network.load_state_dict(state["network"])
        self._carried = state["carried"]
