import numpy as np
import pytest
from hypothesis import strategies as st

from fastrl.arrays import RewardHandler, RewardStream
from tests.arrays.support import close, disguised, for_all, refused
from tests.references import arrays as reference


def test_scales_anneal_from_the_first_merge_and_then_hold():
    handler = RewardHandler({"critic": RewardStream(initial_scale=0, final_scale=1)}, max_epochs=4)
    assert [handler.merge([10], {"critic": [1]})[0] for _ in range(5)] == [10.25, 10.5, 10.75, 11, 11]
    assert handler.metrics == {"critic_mean": 0, "critic_variance": 1, "critic_scale": 1}


@for_all(lengths=st.lists(st.integers(0, 5), max_size=5), count=st.integers(0, 3), use_env=st.booleans())
def test_streams_are_clipped_then_normalised_path_by_path(rng, lengths, count, use_env):
    stream = RewardStream(initial_scale=2, final_scale=2, clip_low=-0.5, clip_high=1)
    names = "abc"[:count]
    handler = RewardHandler(dict.fromkeys(names, stream), use_env_rewards=use_env, normalize_rewards=True, alpha=0.3)
    moments = dict.fromkeys(names, (0, 1))
    for _ in range(2):
        rewards, *scores = rng.normal(size=(count + 1, sum(lengths)))
        streams = dict(zip(names, scores, strict=True))
        given = {name: disguised(rng, values) for name, values in streams.items()}
        merged, expected = handler.merge(disguised(rng, rewards), given, lengths=lengths), rewards * use_env
        for name, values in streams.items():
            scaled, *moments[name] = reference.divide_by_moving_deviation(
                values.clip(-0.5, 1), lengths, 0.3, *moments[name]
            )
            expected += 2 * scaled
            close([handler.metrics[f"{name}_mean"], handler.metrics[f"{name}_variance"]], moments[name])
        assert merged.dtype == np.float32
        close(merged, expected)


def test_a_grid_is_one_path_and_a_stream_can_sit_out():
    handler = RewardHandler({"a": RewardStream(), "b": RewardStream()}, normalize_rewards=True, alpha=1)
    close(handler.merge(np.zeros((2, 2)), {"a": [[0, 0], [0, 4]], "b": None}), [[0, 0], [0, 2]])
    assert (handler.metrics["a_mean"], handler.metrics["b_variance"]) == (1, 1)


@pytest.mark.parametrize(
    ("streams", "lengths", "message"),
    [
        ({"a": [1, 2], "b": [1, np.nan]}, None, r"streams\['b'\] must be finite"),
        ({"a": [1, 2], "b": [1, 1e200]}, None, "variance of"),
        ({"a": [1, 2], "b": [1]}, None, "must have shape"),
        ({"a": [1, 2]}, None, "lacks the entry 'b'"),
        ({"a": None, "b": None, "c": None}, None, "unknown entry 'c'"),
        ({"a": [1, 2], "b": [1, 2]}, [1, 2], "add up"),
    ],
)
def test_a_bad_merge_changes_nothing(streams, lengths, message):
    handler = RewardHandler({"a": RewardStream(), "b": RewardStream()}, normalize_rewards=True)
    refused(ValueError, message, lambda: handler.merge([0, 0], streams, lengths=lengths), handler)


@pytest.mark.parametrize("options", [{"clip_low": 1, "clip_high": 0}, {"clip_low": np.nan}, {"final_scale": np.inf}])
def test_bad_stream_settings_are_named(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        RewardStream(**options)
