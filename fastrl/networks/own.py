"""From a user's function to a Torso. It is tried out first, so that a mistake is met at once and at its line."""

import dataclasses
import itertools
import math
import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastrl._base import user_lines
from fastrl._ext.dense import LEAK
from fastrl.graphs import user_graphs
from fastrl.graphs.library import Tensor, tf
from fastrl.graphs.player.errors import NotLowered
from fastrl.graphs.player.rows import RowProgram
from fastrl.graphs.user_graphs import TRIAL_ROWS
from fastrl.networks.layers import Layers, Ledger
from fastrl.networks.torso import Dense, Kind, Part, Source, Torso

NetworkFunction = Callable[[Layers, Tensor], Tensor]
_OWN_WEIGHTS = "make weights with layers.dense, layers.conv or layers.weight"
_ACTIVATION_OPERATIONS = {"Tanh": "tanh", "Relu": "relu", "Elu": "elu", "LeakyRelu": "lrelu"}


class _Draft(NamedTuple):
    """One trace of the function, with zeros for weights."""

    ledger: Ledger
    rows: Tensor
    features: Tensor
    fingerprints: list[str]


@dataclasses.dataclass(frozen=True)
class _Call:
    """A user's function, and what it is to see. `role` is the setting that named it."""

    role: str
    function: NetworkFunction
    parts: tuple[Part, ...]

    @property
    def inputs(self) -> int:
        return self.parts[-1].stop

    @property
    def where(self) -> str:
        return user_lines.place_of_function(self.function)

    def features(self, ledger: Ledger, rows: Tensor) -> Tensor:
        parts = {part.name: tf.reshape(rows[:, part.start : part.stop], [-1, *part.shape]) for part in self.parts}
        first, *others = self.parts
        is_one_image = first.kind is Kind.IMAGE and all(part.kind is Kind.CRITICS for part in others)
        with user_graphs.running(self.role, self.function, _OWN_WEIGHTS):
            features = self.function(Layers(ledger, parts), parts[first.name] if is_one_image else rows)
        expected = f"{self.role}{self.where} must return a float32 tensor of the shape (rows, features)"
        if not isinstance(features, tf.Tensor) or features.dtype != tf.float32:
            got = features.dtype.name if isinstance(features, tf.Tensor) else reprlib.repr(features)
            raise TypeError(f"{expected}, but returned {got}")
        shape = features.shape
        if not shape.is_fully_defined() or shape.rank != 2 or shape[0] != rows.shape[0] or not shape[1]:
            made = user_graphs.place_of(features.op)
            remedy = "; flatten it with tf.reshape(x, [x.shape[0], -1])" if (shape.rank or 0) > 2 else ""
            raise ValueError(f"{expected}, but made {shape} from {rows.shape[0]} rows{made}{remedy}")
        return features

    def draft(self) -> _Draft:
        ledger = Ledger()
        tensors = []

        def traced(rows: Tensor) -> Tensor:
            tensors.extend([rows, self.features(ledger, rows)])
            return tensors[-1]

        graph = user_graphs.concrete(traced, (TRIAL_ROWS, self.inputs)).graph
        user_graphs.refuse_state(self.role, graph, _OWN_WEIGHTS)
        return _Draft(ledger, tensors[0], tensors[1], user_graphs.fingerprints(graph))

    def require_unchanged(self, fingerprints: Sequence[str]) -> None:
        """Acting keeps the first trace, so training on another would be wrong without any sign of it."""
        user_graphs.require_same(self.role, self.function, self.draft().features.graph, fingerprints)


def _unflattened(ledger: Ledger, flat: Tensor) -> dict[str, Tensor]:
    shapes = {name: weight.shape for name, weight in ledger.declared.items()}
    starts = itertools.accumulate(map(math.prod, shapes.values()), initial=0)
    spans = zip(shapes.items(), starts, strict=False)
    return {name: tf.reshape(flat[start : start + math.prod(shape)], shape) for (name, shape), start in spans}


class _Trial:
    """The function on random weights, with all that it computes on the way."""

    def __init__(self, call: _Call, ledger: Ledger, rows: int) -> None:
        rng = np.random.default_rng(0)
        weights = [
            start.value + rng.standard_normal(shape) * (math.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else 0.1)
            for shape, start, _, _ in ledger.declared.values()
        ]
        self._weights = np.concatenate([np.zeros(0), *weights], axis=None).astype(np.float32)
        self.operations: list[Tensor] = []

        def traced(flat: Tensor, inputs: Tensor) -> list[Tensor]:
            features = call.features(Ledger(_unflattened(ledger, flat)), inputs)
            tensors = [tensor for operation in features.graph.get_operations() for tensor in operation.outputs]
            of_rows = [each for each in tensors if each.dtype == tf.float32 and each.shape[:1] == [rows]]
            self.operations = [tensor.op for tensor in (*of_rows, features)]
            return [*of_rows, features]

        self._function = user_graphs.concrete(traced, self._weights.shape, (rows, call.inputs))

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        """A result for each of `operations`. The last is the features."""
        with tf.device("/CPU:0"):
            return [np.asarray(each) for each in self._function(tf.constant(self._weights), tf.constant(inputs))]


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    scale = np.abs(first[np.isfinite(first)]).max(initial=1.0)
    return np.allclose(first, second, rtol=0, atol=1e-4 * scale, equal_nan=True)


def _unread_parts(call: _Call, ledger: Ledger) -> list[str]:
    """Refuses a function whose rows are not independent, since acting takes them one at a time."""
    inputs, others = np.random.default_rng(1).standard_normal((2, TRIAL_ROWS, call.inputs), np.float32)
    for part in (part for part in call.parts if part.kind is Kind.IMAGE):
        inputs[:, part.start : part.stop] = np.abs(np.tanh(inputs[:, part.start : part.stop]))
    trial = _Trial(call, ledger, TRIAL_ROWS)
    results = trial(inputs)
    among_others = trial(np.concatenate([inputs[:1], others[1:]]))
    if not _agree(results[-1][0], among_others[-1][0]):
        steps = zip(trial.operations, results, among_others, strict=True)
        culprit = next(operation for operation, first, second in steps if not _agree(first[0], second[0]))
        raise ValueError(
            f"{call.role} mixes the rows of a batch{user_graphs.place_of(culprit)}, but a policy acts on one at a"
            " time; axis 0 is the rows, so reduce along axis=-1"
        )
    if not _agree(results[-1][0], _Trial(call, ledger, 1)(inputs[:1])[-1][0]):
        raise ValueError(f"{call.role}{call.where} gives a row other features alone than in a batch")
    if not np.isfinite(results[-1]).all():
        steps_made = zip(trial.operations, results, strict=True)
        culprit = next(operation for operation, result in steps_made if not np.isfinite(result).all())
        where = user_graphs.place_of(culprit)
        warnings.warn(f"{call.role} gives NaN or infinity for standardised observations{where}", stacklevel=2)
        return []

    unread = []
    for part in call.parts:
        changed = inputs.copy()
        changed[:, part.start : part.stop] = others[:, part.start : part.stop]
        if np.array_equal(trial(changed)[-1], results[-1]):
            unread.append(part.name)
    return unread


def _require_all_in_use(call: _Call, draft: _Draft) -> None:
    used = user_graphs.ancestors_of(draft.features)
    if draft.rows.op not in used:
        raise ValueError(f"the result of {call.role}{call.where} does not depend on the observation")
    for name, weight in draft.ledger.declared.items():
        if weight.tensor.graph is not draft.features.graph:
            raise ValueError(f"{name!r}{weight.place} must be made outside tf.function, tf.cond and tf.while_loop")
        if weight.tensor.op not in used:
            raise ValueError(f"{name!r}{weight.place} has no part in the result of {call.role}")


def _activation_between(before: Tensor, after: Tensor) -> str | None:
    operation = after.op
    if operation.type not in _ACTIVATION_OPERATIONS or operation.inputs[0] is not before:
        return None
    has_other_leak = operation.type == "LeakyRelu" and operation.get_attr("alpha") != np.float32(LEAK)
    return None if has_other_leak else _ACTIVATION_OPERATIONS[operation.type]


def _chain_of(draft: _Draft) -> tuple[Dense, ...] | None:
    """Its layers, if the function is no more than those that a built-in network can have."""
    applied = draft.ledger.applied
    if not applied or applied[0].inputs is not draft.rows or 2 * len(applied) != len(draft.ledger.declared):
        return None
    chain: list[Dense] = []
    is_open = False  # whether a layer norm may follow
    for (kind, _, outputs), following in zip(
        applied, [*(each.inputs for each in applied[1:]), draft.features], strict=True
    ):
        activation = _activation_between(outputs, following)
        if following is not outputs and activation is None:
            return None
        if kind == "dense":
            chain.append(Dense(outputs.shape[1], activation, False))
        elif is_open:
            chain[-1] = Dense(outputs.shape[1], activation, True)
        else:
            return None
        is_open = kind == "dense" and activation is None
    return tuple(chain) if [name.rpartition("/")[2] for name in draft.ledger.declared] == _suffixes(chain) else None


def _suffixes(chain: Sequence[Dense]) -> list[str]:
    return [suffix for layer in chain for suffix in ("w", "b", "gain", "shift")[: 4 if layer.normalised else 2]]


def _program_of(call: _Call, ledger: Ledger) -> RowProgram:
    size = sum(math.prod(weight.shape) for weight in ledger.declared.values())
    try:
        return RowProgram.lowered(
            lambda flat, row: call.features(Ledger(_unflattened(ledger, flat)), row), size, call.inputs
        )
    except NotLowered as error:
        where = "" if error.place else call.where
        raise ValueError(f"{call.role}{where} must act in the kernel, but {error}; write it with others") from None


def check_network(name: str, value: object) -> NetworkFunction | Torso:
    if isinstance(value, Torso) or (callable(value) and not isinstance(value, type)):
        return getattr(value, "python_function", value)  # That of a tf.function, which is traced here anyway.
    remedy = f"; on the command line, type --{name.replace('_', '-')} MODULE:FUNCTION" if isinstance(value, str) else ""
    raise TypeError(f"{name} must be a function of (layers, observation), got {reprlib.repr(value)}{remedy}")


def joint_layers(torso: Torso, inputs: int) -> tuple[int, ...]:
    """Inputs that a torso does not take, such as a code, join its features in one hidden layer of ours."""
    return (min(max(torso.features, 64), 256),) if torso.inputs < inputs else ()


def torso_of(role: str, function: NetworkFunction, parts: Sequence[Part]) -> Torso:
    """The function on those parts, which lie end to end. It gets a critic's further inputs only if it reads them."""
    call = _Call(role, function, tuple(parts))
    draft = call.draft()
    call.require_unchanged(draft.fingerprints)
    _require_all_in_use(call, draft)
    unread = _unread_parts(call, draft.ledger)
    if any(part.kind is Kind.CRITICS and part.name in unread for part in parts):
        return torso_of(role, function, [part for part in parts if part.kind is not Kind.CRITICS])
    if unread:
        warnings.warn(f"{role}{call.where} does not read the observation's {', '.join(unread)}", stacklevel=2)

    def graph(weights: Mapping[str, Tensor], rows: Tensor) -> Tensor:
        call.require_unchanged(draft.fingerprints)
        return call.features(Ledger(weights, for_gradients=True), rows)

    declared = draft.ledger.declared
    chain = _chain_of(draft)
    return Torso(
        inputs=call.inputs,
        features=draft.features.shape[1],
        shapes=tuple((name, weight.shape) for name, weight in declared.items()),
        chain=chain,
        program=None if chain else _program_of(call, draft.ledger),
        source=Source(function, graph, tuple(weight.start for weight in declared.values())),
    )
