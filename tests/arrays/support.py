"""Seeded property tests, and the many forms in which one array can arrive."""

import re
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

sizes = st.integers(0, 12)
shares = st.sampled_from([0.0, 0.5, 0.9, 1.0])
float_types = st.sampled_from([np.float32, np.float64])


def for_all(**strategies):
    """Run a test on drawn arguments, among them a generator `rng`."""
    draws = given(rng=st.integers(0, 2**32).map(np.random.default_rng), **strategies)
    return lambda test: settings(max_examples=80)(draws(test))


def disguised(rng, array):
    """The same values, read-only so that a write would raise, in a layout picked at random."""
    form = rng.integers(7)
    if form == 0 and array.size:
        return array.tolist()
    if form == 1:
        array = np.array(array, order="F")
    elif form == 2 and array.ndim:
        array = np.repeat(array[::-1], 2, axis=0)[::-2]
    elif form == 3:
        array = array.astype(array.dtype.newbyteorder())
    elif form == 4:
        array = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    elif form == 5 and array.dtype == bool:
        array = array.astype(rng.choice(["int64", "uint8", "float32"]))
    array = array.view()
    array.flags.writeable = False
    return array


def close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def refused(error, pattern, call, owner):
    """`call` raises, and leaves `owner` as it was."""
    before = owner.state_dict()
    np.testing.assert_raises_regex(error, pattern, call)
    np.testing.assert_equal(owner.state_dict(), before)


def run_page(name):
    """Run the Python blocks of a docs page in order, and return them."""
    page = (Path(__file__).parents[2] / "docs" / name).read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(compile(code, name, "exec"), {})
    return code
