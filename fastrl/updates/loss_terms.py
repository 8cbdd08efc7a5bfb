"""Terms of a user's own in the loss of a policy."""

import dataclasses
import functools
import math
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from fastrl._base import user_lines
from fastrl._base.schedules import Schedule, check_schedule
from fastrl._ext import heads
from fastrl.envs.spaces import ActionCodec, nested, unnested
from fastrl.graphs import user_graphs
from fastrl.graphs.library import Tensor, tf
from fastrl.networks.distributions import Distribution, distribution
from fastrl.networks.forward import Past, Weights, features, forward, scale_inputs, unflatten
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.networks.torso import Part
from fastrl.updates.losses import Loss

# One tensor, or for observations with parts a dict of them.
Observations = Tensor
# One tensor, or for a Dict or a Tuple a dict or a tuple of them.
Actions = Tensor
_NO_WEIGHTS = "a loss term has no weights of its own, but can use those in policy.weights"


class View(NamedTuple):
    """What a loss term needs to know of the policy."""

    spec: NetworkSpec
    parts: tuple[Part, ...]
    has_parts: bool
    actions: ActionCodec
    head: int
    choice_counts: tuple[int, ...]
    is_sampling: bool  # whether it draws from a distribution whose likelihood its loss reads


class TermBatch:
    """The second argument of a loss term's function: a minibatch, as tensors with a row for each step.

    Observations are in the environment's own units and shapes, with a dict for a Dict, and one-hot where discrete.
    Unlike those of `parts.Batch`, they are not yet standardised.
    """

    def __init__(self, view: View, scaling: InputScaling, column: Callable[[str], Tensor]) -> None:
        self._view = view
        self._scaling = scaling
        self._column = column

    def _shaped(self, rows: Tensor) -> Observations:
        rows = tf.cast(rows, tf.float32)
        parts = {each.name: tf.reshape(rows[:, each.start : each.stop], [-1, *each.shape]) for each in self._view.parts}
        return parts if self._view.has_parts else parts["observation"]

    @property
    def observations(self) -> Observations:
        return self._shaped(self._column("observations"))

    @property
    def next_observations(self) -> Observations:
        """The true successors, also where an episode ends. With `n_step`, they are that many steps on."""
        if self._view.spec.recurrent:
            raise ValueError("a recurrent policy has no memories for next_observations")
        return self._shaped(self._column("next_observations"))

    def perturbed(self, std: float) -> Observations:
        """The observations plus normal noise, which has that deviation once they are standardised."""
        rows = tf.cast(self._column("observations"), tf.float32)
        return self._shaped(rows + std * self._column("term_noise") / self._scaling.scale)

    @property
    def actions(self) -> Actions:
        """As the policy drew them: continuous ones with the bounds at -1 and 1, and discrete ones counted from 0.

        They have the shape (rows, entries). For a Dict or a Tuple, they are a dict or a tuple of such tensors.
        """
        codec = self._view.actions
        rows = self._column("actions")
        return nested(codec.space, {leaf.keys: rows[:, leaf.columns] for leaf in codec.leaves})

    @property
    def rewards(self) -> Tensor:
        return self._column("rewards")

    @property
    def advantages(self) -> Tensor:
        """Only algorithms that estimate them have these."""
        return self._column("advantages")


class TermPolicy:
    """The first argument of a loss term's function: the policy that is being trained.

    Its methods take observations like those of the batch, and scale them as acting does. For Dict and Tuple actions,
    calling it gives a dict or a tuple of tensors. Only the on-policy algorithms have `log_prob` and `entropy`.
    """

    def __init__(self, view: View, weights: Weights, scaling: InputScaling, past: Past | None) -> None:
        self._view = view
        self._weights = weights
        self._scaling = scaling
        self._past = past

    def _inputs(self, observations: Observations) -> Tensor:
        view = self._view
        if view.has_parts != isinstance(observations, Mapping):
            expected = f"a dict of {[part.name for part in view.parts]}" if view.has_parts else "one tensor"
            raise TypeError(f"the policy takes {expected}, like batch.observations; got {reprlib.repr(observations)}")
        given = observations if view.has_parts else {"observation": observations}
        is_seen = np.isin([part.start for part in view.parts], view.spec.columns)
        columns = {}
        for part in (part for part, seen in zip(view.parts, is_seen, strict=True) if seen):
            if part.name not in given:
                raise ValueError(f"the observations lack the part {part.name!r}")
            tensor = tf.convert_to_tensor(given[part.name], tf.float32)
            if tensor.shape[1:] != part.shape:
                raise ValueError(f"{part.name!r} has the shape {tensor.shape}, expected rows of {part.shape}")
            columns[part.name] = tf.reshape(tensor, [-1, math.prod(part.shape)])
        rows = next(iter(columns.values())).shape[0]
        filled = [columns.get(part.name, tf.zeros([rows, math.prod(part.shape)])) for part in view.parts]
        return scale_inputs(tf.concat(filled, axis=1), self._scaling)

    def _scores(self, observations: Observations) -> Tensor:
        outputs = forward(self._view.spec, self._weights, self._inputs(observations), self._past)
        return outputs[:, : sum(self._view.choice_counts)]

    def _distribution(self, observations: Observations) -> Distribution:
        if not self._view.is_sampling:
            raise ValueError("log_prob and entropy need an on-policy algorithm")
        return distribution(self._scores(observations), self._weights, self._view.choice_counts)

    def __call__(self, observations: Observations) -> Actions:
        """The actions without noise, with the bounds at -1 and 1. For discrete actions, the logits or DQN's Q."""
        view = self._view
        scores = self._scores(observations)
        edges = np.cumsum([0, *view.choice_counts]).tolist()
        parts = {}
        for leaf in view.actions.leaves:
            own = scores[:, edges[leaf.columns.start] : edges[leaf.columns.stop]]
            parts[leaf.keys] = tf.tanh(own) if view.head >= heads.TANH and isinstance(leaf.space, spaces.Box) else own
        return nested(view.actions.space, parts)

    def features(self, observations: Observations) -> Tensor:
        """What the output layer reads."""
        return features(self._view.spec, self._weights, self._inputs(observations), self._past)

    def log_prob(self, observations: Observations, actions: Actions) -> Tensor:
        """Of actions like `batch.actions`. Action masks do not apply."""
        codec = self._view.actions
        parts = unnested("actions", codec.space, actions)
        for leaf in codec.leaves:
            shape = parts[leaf.keys].shape
            if shape.rank != 2 or shape[1] != leaf.size:
                raise ValueError(f"{leaf.name} have the shape {shape}, expected (rows, {leaf.size})")
        columns = [tf.cast(parts[leaf.keys], tf.float32) for leaf in codec.leaves]
        return self._distribution(observations).log_prob(tf.concat(columns, axis=1))

    def entropy(self, observations: Observations) -> Tensor:
        """Action masks do not apply."""
        return self._distribution(observations).entropy()

    @property
    def weights(self) -> dict[str, Tensor]:
        """By the names that they have in `Policy.named_weights`."""
        return dict(self._weights)


TermFunction = Callable[[TermPolicy, TermBatch], Tensor]


@dataclasses.dataclass(frozen=True)
class LossTerm:
    """An entry of the setting `loss_terms`, which adds a term of your own to the policy's loss, or in DQN to that of Q.

    `function(policy, batch)` gets a `TermPolicy` and a `TermBatch`, and returns one number or one for each row. Their
    mean is multiplied by `weight`, which is a number or a schedule. The mean is logged as "loss/NAME", and the weight
    as "loss_weight/NAME".

    `agent.set(loss_terms=...)` changes the weights during a run. `fastrl.load` needs the terms again, and keeps the
    stored weights. On the command line, the flag is `--loss-terms MODULE:NAME`.

    ES, HAPG, TENPO, InfoGAIL and HGAIL take no loss terms, and neither does an agent with an `expert`. With
    `recurrent`, only the on-policy algorithms take them, and the batch has no `next_observations`.
    """

    name: str
    function: TermFunction = dataclasses.field(repr=False)
    weight: Schedule = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.-]{1,64}", self.name):
            raise ValueError(f"a loss term's name must be a word such as 'smoothness', got {reprlib.repr(self.name)}")
        if not callable(self.function):
            raise TypeError(f"a loss term needs a function of (policy, batch), got {reprlib.repr(self.function)}")
        object.__setattr__(self, "weight", check_schedule(f"the weight of {self.name!r}", self.weight))


def _value_of(term: LossTerm, policy: TermPolicy, batch: TermBatch, rows: int) -> Tensor:
    role = f"the loss term {term.name!r}"
    with user_graphs.running(role, term.function, _NO_WEIGHTS):
        value = term.function(policy, batch)
    where = user_lines.place_of_function(term.function)
    expected = f"{role}{where} must return a float32 tensor that is one number, or one for each row"
    if not isinstance(value, tf.Tensor) or value.dtype != tf.float32:
        got = value.dtype.name if isinstance(value, tf.Tensor) else reprlib.repr(value)
        raise TypeError(f"{expected}, but returned {got}")
    if value.shape not in ((), (rows,)):
        made = user_graphs.place_of(value.op)
        raise ValueError(f"{expected}, but made {value.shape} from {rows} rows{made}; reduce it along axis=-1")
    return value


def _tried(term: LossTerm, view: View, available: frozenset[str], used: set[str]) -> Tensor:
    """The term's graph. The columns that it reads are added to `used`."""
    spec = view.spec
    rows = user_graphs.TRIAL_ROWS
    widths = dict.fromkeys(("observations", "next_observations", "term_noise"), (spec.inputs,))
    widths["actions"] = (len(view.choice_counts),)

    def column(name: str) -> Tensor:
        if name not in available:
            raise ValueError(f"this algorithm's batches have no {name}")
        used.add(name)
        return tf.zeros((rows, *widths.get(name, ())))

    def traced(flat: Tensor) -> Tensor:
        scaling = InputScaling.identity(spec.inputs)
        past = Past(tf.ones((1, rows)), tf.zeros((rows, spec.memory_size)))
        policy = TermPolicy(view, unflatten(spec, flat), scaling, past)
        value = _value_of(term, policy, TermBatch(view, scaling, column), rows)
        user_graphs.require_gradient(f"the loss term {term.name!r}", term.function, value, flat)
        return value

    return user_graphs.concrete(traced, (spec.size,)).graph


@dataclasses.dataclass(frozen=True, eq=False)
class Terms:
    """A run's loss terms inside a step. Their weights, which change, come with each minibatch."""

    terms: Sequence[LossTerm]
    view: View
    columns: frozenset[str]  # those that the terms read

    @classmethod
    def checked(cls, terms: Sequence[LossTerm], view: View, available: frozenset[str]) -> "Terms":
        """Each is tried on a small batch with the `available` columns, which finds the mistakes in its function."""
        used: set[str] = set()
        for term in terms:
            role = f"the loss term {term.name!r}"
            first, second = (_tried(term, view, available, used) for _ in range(2))
            user_graphs.refuse_state(role, first, _NO_WEIGHTS, "; batch.perturbed(std) gives observations with noise")
            user_graphs.require_same(role, term.function, second, user_graphs.fingerprints(first))
        return cls(terms, view, frozenset(used))

    @property
    def metric_names(self) -> list[str]:
        return [f"loss/{term.name}" for term in self.terms]

    def added_to(
        self, loss: Loss, weights: Weights, batch: Tensor, mean: Callable[[Tensor], Tensor], past: Past | None = None
    ) -> Loss:
        """`batch` has the `columns`, the observations' `scaling`, and `term_weights` with a last axis for the terms."""
        policy = TermPolicy(self.view, weights, batch.scaling, past)
        given = TermBatch(self.view, batch.scaling, functools.partial(getattr, batch))
        total = loss.total
        metrics = dict(loss.metrics)
        for i, (term, name) in enumerate(zip(self.terms, self.metric_names, strict=True)):
            metrics[name] = mean(_value_of(term, policy, given, batch.observations.shape[0]))
            total += tf.reshape(batch.term_weights, [-1])[i] * metrics[name]
        return Loss(total, metrics)
