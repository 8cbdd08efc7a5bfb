"""Random tables of steps, and their losses in NumPy."""

import dataclasses
import functools

import numpy as np

from fastrl.graphs import runner
from fastrl.graphs.library import tf
from fastrl.graphs.reference import TensorFlowScan
from fastrl.networks.encoder import Encoder
from fastrl.networks.spec import InputScaling, NetworkSpec
from fastrl.updates import tables
from fastrl.updates.descent import whole_gradient
from fastrl.updates.models import PolicyModel
from fastrl.updates.tables import Table
from tests.references import networks as reference

MODELS = {
    "gaussian": PolicyModel(NetworkSpec(3, (4,), 2, "tanh", log_stds=2), (1, 1)),
    "masked": PolicyModel(NetworkSpec(3, (4,), 5, "tanh"), (2, 3)),
    "gru": PolicyModel(NetworkSpec(3, (), 3, "tanh", recurrent="gru", recurrent_size=2), (3,)),
    "lstm": PolicyModel(NetworkSpec(3, (), 1, "tanh", log_stds=1, recurrent="lstm", recurrent_size=2), (1,)),
    "image": PolicyModel(NetworkSpec(10, (2,), 2, "tanh", encoder=Encoder(((3, 3, 1),), ((2, 2, 1),), 1)), (2,)),
    # Its choices form two groups.
    "mixed": PolicyModel(NetworkSpec(3, (), 26, "tanh", log_stds=2), (2, 3, 19, 1, 1)),
}
SEQUENCE_LENGTH = 4


RUNNER = runner.Runner()


class UnoptimizedScan(TensorFlowScan):
    """In place of one that XLA compiles. Optimising the graph would take longer than a test runs it."""

    def __call__(self, arguments):
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        try:
            return super().__call__(arguments)
        finally:
            tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@functools.cache
def without_xla(signature, xla):
    return (UnoptimizedScan if xla else TensorFlowScan)(signature, False)


def run_eagerly(monkeypatch):
    """The same programs without XLA, whose compilation would take seconds for each."""
    monkeypatch.setattr(runner, "_tensorflow_scan", without_xla)
    monkeypatch.setattr(tables, "PIECE_ROWS", 8)


def gradient_of(loss, table, weights, scalars=None):
    return whole_gradient(RUNNER, loss, table, np.float32(weights), scalars)


def random_weights(size, rng):
    return rng.normal(0, 0.5, size).astype(np.float32)


def outputs(spec, flat, table, memories="memories"):
    """(T, N, outputs)"""
    x = table.observations.astype(float)
    if spec.recurrent:
        return reference.unroll(spec, flat, x, table.columns["starts"], table.columns[memories])
    return reference.forward(spec, flat, x.reshape(-1, spec.inputs))[0].reshape(*x.shape[:2], -1)


def choices_of(model):
    return model.choice_counts[: len(model.choice_counts) - model.spec.log_stds]


def distribution(model, flat, table):
    scores = outputs(model.spec, flat[: model.spec.size], table)[..., : sum(model.choice_counts)]
    masks = table.columns.get("masks", True)
    if not model.spec.log_stds:
        return reference.Categorical(scores, model.choice_counts, masks)
    log_std = flat[model.spec.size - model.spec.log_stds : model.spec.size].astype(float)
    counts = choices_of(model)
    return reference.Product(scores, counts, log_std, masks) if counts else reference.Normal(scores, log_std)


def random_table(model, flat, rng, lengths=(8, 4, 3)):
    """Padded columns of steps, drawn by a policy near `flat`."""
    spec, shape, counts = model.spec, (max(lengths), len(lengths)), choices_of(model)
    columns = {"advantages": rng.normal(size=shape), "returns": rng.normal(size=shape)}
    chosen = rng.integers(counts, size=(*shape, len(counts))) if counts else np.zeros((*shape, 0), int)
    columns["actions"] = np.dstack([chosen, rng.normal(size=(*shape, spec.log_stds)).astype(np.float32)])
    if len(counts) > 1:
        columns["masks"] = rng.random((*shape, sum(counts))) < 0.6
        np.put_along_axis(columns["masks"], np.cumsum(counts) - counts + chosen, True, -1)
    if spec.recurrent:
        columns["starts"] = (np.arange(shape[0])[:, None] % SEQUENCE_LENGTH == 0) | (rng.random(shape) < 0.2)
        columns["memories"], columns["value_memories"] = rng.normal(size=(2, *shape, spec.memory_size))
    observations, valid = (
        rng.normal(size=(*shape, spec.inputs)).astype(np.float32),
        np.arange(shape[0])[:, None] < lengths,
    )
    table = Table(observations, InputScaling.identity(spec.inputs), valid, columns, spec.recurrent and SEQUENCE_LENGTH)
    log_probs = distribution(model, flat, table).log_prob(columns["actions"]) + rng.normal(0, 0.2, shape)
    return table.with_columns(log_probs=log_probs)


def with_ruined_padding(table):
    def ruin(array):
        array = array.astype(np.float32)
        array[~table.valid] = np.nan
        return array

    columns = {name: ruin(column) for name, column in table.columns.items()}
    return dataclasses.replace(table, observations=ruin(table.observations), columns=columns)


def mean(values, table):
    return values[table.valid].mean()
