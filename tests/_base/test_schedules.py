import numpy as np
import pytest

from fastrl._base.schedules import check_schedule, value_at, values_at

SHARES = [0, 0.125, 0.25, 0.5, 1, 3]
VALUES = {
    "linear:4,2,0.5": [4, 3.5, 3, 2, 2, 2],
    "cosine:4,2,0.5": [4, 3 + 0.5**0.5, 3, 2, 2, 2],
    "exponential:256,1": [256, 128, 64, 16, 1, 1],
    "piecewise:0=1,0.25=3,0.75=0": [1, 2, 3, 1.5, 0, 0],
    "piecewise: 0 = 1, 0.25=3, 0.25=8, 1=2": [1, 2, 8, 6, 2, 2],
    "stepwise:0=4,0.25=2,0.9=1": [4, 4, 2, 2, 1, 1],
}


@pytest.mark.parametrize("text", VALUES)
def test_values(text):
    assert check_schedule("rate", text, positive=True) == text
    assert [value_at(text, share) for share in SHARES] == pytest.approx(VALUES[text], rel=1e-12)
    shares = np.random.default_rng(0).uniform(0, 1.1, 500)
    assert values_at(text, shares).tolist() == [value_at(text, share) for share in shares.tolist()]


def test_a_cosine_is_above_zero_until_the_last_step():
    assert value_at("cosine:1e-3,0", 1 - 1e-10) > 0 == value_at("cosine:1e-3,0", 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cosin:1,0", "the kinds are linear, cosine"),
        ("cosine:1", "cosine:START,END"),
        ("exponential:1,0", "end of rate"),
        ("piecewise:1,0.5", "0=START,FRACTION=VALUE"),
        ("piecewise:0=1=1,1=1=1", "0=START,FRACTION=VALUE"),
        ("piecewise:0.1=1,1=0", "rise from 0"),
        ("stepwise:0=1,0.5=1,0.2=0", "rise from 0"),
        ("stepwise:0=1,50000=0.1", "fraction of rate"),
        ("stepwise:0=1,nan=0.1", "fraction of rate"),
        ("piecewise:0=1,0.5=2,1=1", "each value of rate"),
        ("piecewise:0=1,0.5=0,1=1", "each value of rate"),
        ("piecewise:0=0,1=1", "start of rate"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        check_schedule("rate", text, maximum=1, positive=True)
