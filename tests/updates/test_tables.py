"""How a table's rows are dealt into minibatches."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastrl.networks.spec import InputScaling
from fastrl.updates.tables import Table


def table_of(valid, sequence_length=None):
    return Table(np.zeros((*valid.shape, 1), np.float32), InputScaling.identity(1), valid, {}, sequence_length)


def test_rows_are_dealt_evenly():
    pieces = table_of(np.ones((65, 1), bool)).shuffled(np.random.default_rng(0), 64, 1)
    assert np.count_nonzero(pieces.shares, axis=1).tolist() == [33, 32]


@given(
    steps=st.integers(1, 12),
    envs=st.integers(1, 4),
    length=st.none() | st.integers(1, 50),
    batch_size=st.integers(1, 20),
    seed=st.integers(0, 99),
)
def test_each_epoch_reads_each_valid_row_once_whatever_the_padding(steps, envs, length, batch_size, seed):
    rng = np.random.default_rng(seed)
    valid = rng.random((steps, envs)) < 0.7
    valid[0, 0] = True
    pieces = table_of(valid, length).shuffled(rng, batch_size, 2)
    assert pieces.order.shape == table_of(np.ones_like(valid), length).shuffled(rng, batch_size, 2).order.shape
    real = pieces.shares > 0
    assert sorted(pieces.order[real]) == sorted(2 * np.flatnonzero(valid).tolist())
    assert valid.ravel()[pieces.order[: pieces.count]].all()
    assert (pieces.order[pieces.count :] == -1).all()
    np.testing.assert_allclose(pieces.shares[: pieces.count].sum(axis=1), 1, rtol=1e-5)

    # A sequence goes through time, then on to the next environment.
    shape = len(real), min(length or 1, valid.size), -1
    rank = np.cumsum(valid.T).reshape(envs, steps).T.ravel()
    assert (np.diff(rank[pieces.order.reshape(shape)], axis=1)[real.reshape(shape)[:, 1:]] == 1).all()
