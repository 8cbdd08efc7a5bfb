"""What GAIL makes of demonstrations from other projects."""

import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl._base.treefile import read_tree
from tests.storage.demonstrations.files import ACTIONS, LENGTHS, OBSERVATIONS, STEPS, write_h5

ENDS = np.isin(np.arange(STEPS), LENGTHS.cumsum() - 1)
NEVER = np.zeros(STEPS, bool)
SMALL = {"preset": False, "hidden": (8,), "critic_hidden": (8,), "num_envs": 2, "rollout_steps": 32}


def weights_after(demonstrations):
    with fastrl.GAIL("CartPole-v1", demonstrations=demonstrations, **SMALL) as agent:
        return agent.learn(192).policy.weights.tolist()


def test_time_outs_in_a_file_are_no_terminations(tmp_path):
    def from_file(**marks):
        return weights_after(write_h5(tmp_path / "a.h5", {"observations": OBSERVATIONS, "actions": ACTIONS, **marks}))

    expected = from_file(timesteps=LENGTHS, terminated=NEVER)
    assert from_file(terminals=NEVER, timeouts=ENDS) == from_file(truncated=ENDS) == expected
    assert from_file(terminals=ENDS, timeouts=NEVER) != expected


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_id_or_object_is_taken_and_a_checkpoint_needs_neither(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    columns = {"rewards": [1.0] * 3, "terminations": [False] * 3, "truncations": [False, False, True]}
    buffers = [
        minari.data_collector.EpisodeBuffer(id=i, observations=OBSERVATIONS[i : i + 4], actions=ACTIONS[:3], **columns)
        for i in range(2)
    ]
    both = {"observation_space": spaces.Box(0, 1, (4,)), "action_space": spaces.Discrete(2)}
    for given in (minari.create_dataset_from_buffers("toy/two-v0", buffers, **both), "toy/two-v0"):
        fastrl.GAIL("CartPole-v1", demonstrations=given, demonstration_episodes=1, **SMALL).save(tmp_path / "a.h5")
        with monkeypatch.context() as patch:
            patch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "none"))
            assert isinstance(fastrl.load(tmp_path / "a.h5"), fastrl.GAIL)
        np.testing.assert_equal(
            read_tree(tmp_path / "a.h5", ["agent"])["demonstrations"]["observations"], OBSERVATIONS[:3]
        )
