"""Replay memories without a capacity, against those whose capacity is never reached."""

import numpy as np
import pytest

from fastrl import arrays

FIELDS = {"obs": (2, "float32")}


def add(buffer, rng, count):
    rows = rng.normal(size=(count + 1, 2))
    if isinstance(buffer, arrays.TransitionBuffer):
        flags = rng.random((2, count, 1)) < 0.05
        steps = {"obs": rows[:-1, None], "next_obs": rows[1:, None], "reward": rows[1:, :1]}
        buffer.add(**steps, terminated=flags[0], truncated=flags[1])
    else:
        buffer.add(obs=rows[1:])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (arrays.ReplayBuffer, {}),
        (arrays.PrioritizedReplayBuffer, {}),
        (arrays.TransitionBuffer, {"n_step": 3}),
        (arrays.TransitionBuffer, {"alpha": 0.5}),
    ],
)
def test_it_keeps_everything_and_draws_the_same(kind, options, tmp_path):
    samples = []
    for capacity in (None, 10_000):
        buffer = kind(capacity, FIELDS, **options)
        rng = np.random.default_rng(0)
        for count in (1023, 1, 5, 4000, 900):
            add(buffer, rng, count)
            if "indices" in (drawn := buffer.sample(8)):
                buffer.update_priorities(drawn["indices"], rng.random(8))
            buffer.save(tmp_path / "buffer")
            buffer = kind.load(tmp_path / "buffer")
        assert (len(buffer), buffer.capacity) == (5929, capacity)
        samples.append([buffer.sample(64), buffer.get(np.arange(5929))])
    np.testing.assert_equal(*samples)


def test_paths(tmp_path):
    buffer = arrays.PathBuffer(None, FIELDS)
    for length in range(1, 50):
        buffer.add(obs=np.zeros((length, 2)))
    buffer.save(tmp_path / "buffer")
    assert repr(arrays.PathBuffer.load(tmp_path / "buffer")) == "<PathBuffer: 49, ['obs']>"


def test_growing_beyond_the_memory_is_refused_and_loses_nothing(monkeypatch):
    buffer = arrays.ReplayBuffer(None, {"obs": (2**15, "uint8")})
    buffer.add(obs=np.ones((1000, 2**15), np.uint8))
    monkeypatch.setattr("fastrl._base.checks.memory_limit", lambda: 2**26)
    with pytest.raises(ValueError, match="without a capacity needs"):
        buffer.add(obs=np.ones((1100, 2**15), np.uint8))
    assert len(buffer) == 1000
