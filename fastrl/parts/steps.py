"""A user's step as one of fastrl's. It is tried out when it is traced, so that a mistake is met at its line."""

import dataclasses
import reprlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastrl._base import user_lines
from fastrl.graphs import trees, user_graphs
from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.seam import Step
from fastrl.parts.tools import Adam, Batch, StepSettings, described, has_shape
from fastrl.updates.losses import Loss
from fastrl.updates.transitions import Transitions

ROLE = "the step"
_NO_VARIABLES = "keep weights in the state, as a parts.Adam"
_MISSED = {
    "weights": "the step never calls batch.mean, so nothing undoes the bias of prioritized_replay",
    "next_masks": "the environment forbids some actions, but the step never reads batch.next_masks",
}


def require_value(step: object, where: str) -> None:
    """Programs are shared by equal steps, so a step must be nothing but its fields."""
    expected = "the step must be an instance of a class with @dataclasses.dataclass(frozen=True) and __call__"
    if isinstance(step, type) or not dataclasses.is_dataclass(step) or not callable(step):
        raise TypeError(f"{expected}, but `define` returned {reprlib.repr(step)}{where}")
    name = type(step).__name__
    options = vars(type(step)).get("__dataclass_params__")
    if not (options and options.frozen and options.eq):
        raise TypeError(f"{expected}, which {name}{user_lines.place_of_function(step)} is not")
    for field in dataclasses.fields(step):
        try:
            hash(getattr(step, field.name))
        except TypeError:
            raise TypeError(
                f"the field {field.name!r} of {name}{where} could change, since it cannot be hashed;"
                " make a list a tuple, and keep arrays in the state"
            ) from None


def checked_state(state: Any, policy_weights: np.ndarray, where: str) -> Any:
    """With float32 arrays of its own."""
    if not (isinstance(state, tuple) and getattr(state, "_fields", None)) or isinstance(state, Adam):
        raise TypeError(
            f"the state must be a NamedTuple of your own, but `define` returned {reprlib.repr(state)}{where}"
        )
    members = []
    for name, member in state._asdict().items():  # type: ignore[attr-defined]
        if not isinstance(member, Adam | np.ndarray | np.number | float | int):
            raise TypeError(
                f"the state's {name}{where} must be a parts.Adam, an array or a number: {reprlib.repr(member)}"
            )
        members.append(member if isinstance(member, Adam) else np.array(member, np.float32))
        if not all(np.isfinite(leaf).all() for leaf in trees.leaves_of(members[-1])):
            raise ValueError(f"the state's {name}{where} must be finite")
    if not np.array_equal(trees.leaves_of(members[0])[0], policy_weights):
        raise ValueError(f"the first field of the state{where} is what acts, so it must begin as the policy's weights")
    return type(state)(*members)


def _named_leaves(state: Any) -> Iterator[tuple[str, object]]:
    for name, member in state._asdict().items():
        if isinstance(member, Adam):
            yield from ((f"{name}.{part}", leaf) for part, leaf in member._asdict().items())
        else:
            yield name, member


@dataclasses.dataclass(frozen=True)
class OwnStep:
    step: Step
    metrics: tuple[str, ...]
    choices: int  # of Discrete actions, or else 0
    expected: tuple[str, ...]  # what the step must read, or else something of its user's is dropped

    def _columns(self, batch: Transitions) -> dict[str, Tensor]:
        columns = {name: getattr(batch, name) for name in ("actions", "rewards", "discounts", "number")}
        columns |= {name: batch.scaled(getattr(batch, name)) for name in ("observations", "next_observations")}
        if batch.weights is not None:
            columns["weights"] = batch.weights
        if not self.choices:
            return columns | {"noise": batch.noise}
        one_hot = tf.equal(batch.actions, np.arange(self.choices, dtype=np.float32))
        columns["actions"] = tf.cast(one_hot, tf.float32)
        for name in ("masks", "next_masks"):
            given = getattr(batch, name, None)
            columns[name] = tf.ones_like(one_hot) if given is None else given
        return columns

    def _next_state(self, state: Any, result: object) -> Any:
        returned = f"the step{user_lines.place_of_return(self.step)}"
        kind = type(state)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], kind)):
            raise TypeError(f"{returned} must return a {kind.__name__} and a dict of metrics: {reprlib.repr(result)}")
        for name, before, after in zip(state._fields, state, result[0], strict=True):
            if isinstance(before, Adam) != isinstance(after, Adam):
                remedy = "; minimize returns an Adam and the loss" if type(after) is tuple else ""
                raise TypeError(f"{returned} turns {name} from {described(before)} into {described(after)}{remedy}")
        for (name, before), (_, after) in zip(_named_leaves(state), _named_leaves(result[0]), strict=True):
            if not has_shape(after, *before.shape):  # type: ignore[attr-defined]
                raise ValueError(f"{returned} turns {name} from {described(before)} into {described(after)}")
        for name, before, after in zip(state._fields, state, result[0], strict=True):
            if isinstance(before, Adam) and after.weights is before.weights:
                raise ValueError(f"{returned} leaves {name} as it was; return the Adam that minimize gives")
        return result[0]

    def _outputs(self, metrics: object, batch: Transitions) -> dict[str, Tensor]:
        returned = f"the step{user_lines.place_of_return(self.step)}"
        if not isinstance(metrics, Mapping):
            raise TypeError(f"{returned} must return a dict of metrics after its state, but gave {described(metrics)}")
        if (names := [name for name in metrics if name != "errors"]) and set(names) - set(self.metrics):
            raise ValueError(f"{returned} gives the metrics {names}, but the agent's `metrics` lists {self.metrics}")
        for name in self.metrics:
            if not has_shape(metrics.get(name)):
                raise ValueError(f"{returned} must give one number as {name!r}, not {described(metrics.get(name))}")
        outputs = {name: metrics[name] for name in self.metrics}
        if batch.weights is None:
            return outputs
        if not has_shape(metrics.get("errors"), *batch.rewards.shape):
            raise ValueError(
                f"prioritized_replay needs {returned} to give the metric 'errors', of the shape {batch.rewards.shape},"
                f" not {described(metrics.get('errors'))}"
            )
        return outputs | {"errors": tf.abs(metrics["errors"])}

    def _traced(
        self, state: Any, batch: Transitions, scalars: Mapping[str, Tensor], read: set[str]
    ) -> tuple[Any, dict[str, Tensor]]:
        acting = trees.leaves_of(state)[0]
        arguments = state, Batch(self._columns(batch), read), StepSettings(scalars, read, acting, batch)
        with user_graphs.running(ROLE, self.step, _NO_VARIABLES):
            result = self.step(*arguments)
        next_state = self._next_state(state, result)
        if batch.terms and "loss_terms" not in read:
            where = user_lines.place_of_function(self.step)
            raise ValueError(f"loss_terms need the step{where} to call minimize on the first field of its state")
        # The step may have called minimize inside a condition, which its tensors cannot leave.
        term_metrics = batch.with_terms(Loss.of(0.0), acting).metrics
        return next_state, self._outputs(result[1], batch) | term_metrics

    def _draft(self, arguments: tuple[Any, Transitions, Mapping[str, Tensor]], read: set[str]) -> Tensor:
        """A graph of the step alone."""
        state, batch, scalars = arguments
        leaves: list[Tensor] = []
        structure = trees.flatten((state, vars(batch) | {"terms": None}, scalars), leaves)

        def traced(*inputs: Tensor) -> list[Tensor]:
            state, columns, scalars = trees.unflatten(structure, iter(inputs))
            return trees.leaves_of(self._traced(state, Transitions(**columns | {"terms": batch.terms}), scalars, read))

        return tf.function(traced, autograph=False).get_concrete_function(*map(tf.TensorSpec.from_tensor, leaves)).graph

    def __call__(self, state: Any, batch: Transitions, scalars: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        read: set[str] = set()
        first, second = (self._draft((state, batch, scalars), read) for _ in range(2))
        instead_of_noise = "" if self.choices else "; use batch.noise"
        user_graphs.refuse_state(ROLE, first, _NO_VARIABLES, instead_of_noise)
        user_graphs.require_same(ROLE, self.step, second, user_graphs.fingerprints(first))
        for name in self.expected:
            if name not in read:
                message = _MISSED.get(name, f"{name} does nothing, since the step never reads it")
                warnings.warn(message + user_lines.place_of_function(self.step), stacklevel=2)
        return self._traced(state, batch, scalars, read)
