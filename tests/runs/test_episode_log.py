"""The log of every episode, and the return of those that have just ended."""

import shutil
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import fastrl
from fastrl.runs.curves import pooled
from fastrl.storage import episodes
from tests.training.support import iterate, small_es, small_ppo


class Growing(gymnasium.Env):
    """Episode k lasts k steps that pay 2 each, and every second one tells its number."""

    observation_space = spaces.Box(-1, 1, (4,))
    action_space = spaces.Discrete(2)
    number = 0

    def reset(self, *, seed=None, options=None):
        self.number += self.number == 0 or self.left == 0
        self.left = self.number
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(4, np.float32), 2.0, self.left == 0, False, {} if self.number % 2 else {"回报": self.number}


def logged(folder):
    return fastrl.load_episodes(folder).tolist()


def test_the_rows_are_the_episodes(tmp_path):
    agent = iterate(small_ppo(Growing, log_info=["回报"]), 2, out=tmp_path)
    rows = fastrl.load_episodes(tmp_path)
    numbers = np.arange(1, 11).repeat(2)
    expected = {"episode": np.arange(1, 21), "env": [0, 1] * 10, "length": numbers, "return": 2 * numbers}
    expected |= {"steps": numbers * (numbers + 1) - [1, 0] * 10, "info/回报": np.where(numbers % 2, np.nan, numbers)}
    np.testing.assert_equal({name: rows[name] for name in rows.dtype.names}, expected)
    assert rows.tobytes() == agent.episodes.tobytes() == np.load(tmp_path / "episodes.npy").tobytes()
    # Episodes 1 to 7 end in the first iteration, and 8 to 10 in the second.
    assert [(row["latest_return"], row["episode_return"]) for row in agent.history] == [(8, 8), (18, 11)]


@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
def test_resets_count_as_no_steps(mode):
    agent = iterate(small_ppo(gymnasium.vector.SyncVectorEnv([Growing] * 2, autoreset_mode=mode)), 1)
    assert agent.episodes["steps"][:6].tolist() == [1, 2, 5, 6, 11, 12]


def test_an_iteration_in_which_nothing_ends_has_no_latest_return():
    agent = iterate(small_ppo("Pendulum-v1"), 8)
    assert np.isfinite([row["latest_return"] for row in agent.history]).tolist() == [i == 6 for i in range(8)]


def test_the_members_of_a_generation_are_its_episodes():
    agent = iterate(small_es(), 2)
    rows = agent.episodes
    assert rows["env"].tolist() == [*range(8)] * 2
    assert rows["steps"].tolist() == rows["length"].cumsum().tolist()
    assert (rows["steps"][-1], rows["return"][8:].mean()) == (agent.steps, agent.history[-1]["latest_return"])


def test_a_run_that_is_set_back_forgets_the_other_future(tmp_path):
    iterate(small_es(), 2, out=tmp_path / "a")
    early = (tmp_path / "a/checkpoint.h5").read_bytes()
    iterate(fastrl.load(tmp_path / "a"), 3, out=tmp_path / "a")
    (tmp_path / "a/checkpoint.h5").write_bytes(early)
    agent = iterate(fastrl.load(tmp_path / "a", sigma=1.0), 1)  # Away from its folder, at first.
    iterate(agent, 1, out=tmp_path / "a")
    assert logged(tmp_path / "a") == iterate(iterate(small_es(), 2).set(sigma=1.0), 2).episodes.tolist()


def test_a_branch_has_the_episodes_that_led_to_it(tmp_path):
    trunk = iterate(small_es(checkpoint_every=1), 4, out=tmp_path / "a")
    branch = fastrl.load(tmp_path / f"a/checkpoints/step-{trunk.history[1]['steps']}.h5", sigma=1.0)
    iterate(branch, 1, out=tmp_path / "b")
    assert logged(tmp_path / "b") == logged(tmp_path / "a")[:16] + branch.episodes.tolist()


def test_a_callback_can_set_the_run_back(tmp_path):
    agent = iterate(small_es(), 1, out=tmp_path)
    states = [agent.state_dict()]

    def go_back_once(agent, metrics):
        if metrics["iteration"] == 3 and states:
            agent.set(sigma=1.0).load_state_dict(states.pop())
        return metrics["iteration"] < 4

    agent.learn(out=tmp_path, callback=go_back_once)
    assert logged(tmp_path) == iterate(iterate(small_es(), 1).set(sigma=1.0), 3).episodes.tolist()
    assert fastrl.load(tmp_path).history == agent.history


def test_missing_episodes_are_pointed_out_and_never_made_up(tmp_path):
    iterate(small_es(), 2, out=tmp_path / "a")
    agent = fastrl.load(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    iterate(small_es(seed=1), 3, out=tmp_path / "a")
    iterate(agent, 1, out=tmp_path / "b")
    with pytest.warns(UserWarning, match="lacks 16 of 24 episodes"):
        assert [row[0] for row in logged(tmp_path / "b")] == list(range(17, 25))


def test_a_log_that_is_deleted_meanwhile_comes_back(tmp_path):
    agent = small_es().learn(500, out=tmp_path, callback=lambda *_: (tmp_path / "episodes.npy").unlink(missing_ok=True))
    assert logged(tmp_path) == agent.episodes.tolist()


def test_a_damaged_log_is_refused_and_changes_nothing(tmp_path):
    iterate(small_es(), 1, out=tmp_path)
    file = tmp_path / "episodes.npy"
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    with pytest.warns(UserWarning, match="cut off after 7 of 8"):
        assert len(logged(file)) == 7
    np.save(file, np.array([print], object))
    for content in (b"", whole[:40], whole.replace(b"<f8", b"|O8"), whole.replace(b"}", b"("), file.read_bytes()):
        file.write_bytes(content)
        for read in (fastrl.load_episodes, lambda folder: fastrl.load(folder).learn(1, out=folder)):
            with pytest.raises(fastrl.FileFormatError, match=r"episodes\.npy.*damaged"):
                read(tmp_path)
        assert file.read_bytes() == content


@pytest.mark.parametrize("has_folder", [True, False])
def test_memory_stays_flat(tmp_path, monkeypatch, has_folder):
    monkeypatch.setattr(episodes, "KEPT_IN_MEMORY", 1500)
    agent = small_es(population=1000, env_kwargs={"max_episode_steps": 1}, total_steps=10**6)
    out = tmp_path if has_folder else None
    agent.learn(5000, out=out)
    tracemalloc.start()
    agent.learn(100_000, out=out)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10**6  # The rows take 4 MB.
    assert agent.episodes["episode"].tolist() == list(range(103_501, 105_001))
    assert not has_folder or fastrl.load_episodes(out)["episode"].tolist() == list(range(1, 105_001))


def test_a_subclass_keeps_its_own_attributes():
    agent = small_es()
    agent.episodes = agent.changes = 3
    assert (agent.learn(1).episodes, agent.changes) == (3, 3)


def test_a_plot_pools_many_points_by_their_episodes_and_without_lag():
    steps = np.arange(1.0, 1201)
    counts = np.tile([1, 0, 3], 400)
    curve = pooled(steps, steps, np.where(counts, steps, np.nan), counts.cumsum())
    assert (len(curve.x), curve.y[0]) == (200, (1 + 3 * 3 + 4 + 3 * 6) / 8)
    assert curve.x.tolist() == curve.y.tolist()


def test_the_usual_plot_has_both_returns(cli):
    last = iterate(small_es(), 2, out="a").history[-1]
    shown = cli("plot a")[1]
    assert all(f"{name} {last[name]:.6g} at" in shown for name in ("latest_return", "episode_return"))
