"""Real Ray, with two nodes on loopback."""

import os
import signal
import socket
import threading
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest

import fastrl
from fastrl._base import seeds
from fastrl.envs.source import EnvSource
from fastrl.policies.policy import actor_of
from fastrl.rollouts.cluster.connection import staying_local
from fastrl.rollouts.cluster.engine import seating
from fastrl.rollouts.engines import open_engine
from fastrl.rollouts.populations import unperturbed
from tests.cli.support import TINY, refusal
from tests.networks.own_networks import residual
from tests.tasks.maze import compiled_maze
from tests.training.support import assert_same_run, iterate, small_es, small_ppo

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def nodes():
    from ray.cluster_utils import Cluster

    with staying_local():
        cluster = Cluster(enable_token_auth=False)
        try:
            cluster.add_node(num_cpus=1, include_dashboard=False, no_monitor=True, include_log_monitor=False)
            cluster.add_node(num_cpus=1)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture
def address(nodes):
    return nodes.address


class Mortal(gymnasium.Wrapper):
    """CartPole whose process dies in the middle of an episode, once each time that the file `trigger` appears."""

    def __init__(self, trigger):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.trigger = trigger

    def step(self, action):
        try:
            Path(self.trigger).unlink()
        except FileNotFoundError:
            observation, reward, *flags, _ = self.env.step(action)
            return observation, reward, *flags, {"place": observation[0]}
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:hidden does nothing")
@pytest.mark.parametrize("own", [{}, {"noise_rank": 2}, {"network": residual}])
def test_es_has_the_weights_of_threads(address, own):
    settings = {"population": 32, "min_steps": 2000, "observation_stats_rate": 0.3, "noiseless_episodes": 2}
    settings |= own
    remote = iterate(small_es(cluster=address, **settings), 3)
    assert_same_run(remote, iterate(small_es(**settings), 3))
    assert f"Ray cluster {address}" in repr(remote)


def test_nothing_leaves_loopback(address):
    small_es(cluster=address)
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
    for process in psutil.Process().children(recursive=True):
        if process.status() != psutil.STATUS_ZOMBIE:
            assert "dashboard.py" not in " ".join(process.cmdline())
            assert all("127.0.0.1" in each.raddr.ip for each in process.net_connections() if each.raddr)


def test_replies_do_not_grow_with_the_weights(address):
    def traffic(hidden):
        return iterate(small_es(cluster=address, hidden=hidden), 1).run.envs.traffic

    small, large = traffic((8,)), traffic((200, 200))
    assert (large.received_bytes, large.sent_bytes) == (small.received_bytes, small.sent_bytes)
    assert 4 * 41_602 < large.broadcast_bytes < 4 * 41_602 + 10_000  # The weights once, and no noise.


def test_a_killed_worker_changes_nothing(address, tmp_path):
    trigger = tmp_path / "die"
    local = iterate(small_es(lambda: Mortal(trigger), log_info=["place"]), 3)
    remote = iterate(small_es(lambda: Mortal(trigger), log_info=["place"], cluster=address), 1)
    trigger.touch()
    assert_same_run(iterate(remote, 2), local)
    assert not trigger.exists()


def test_ppo_has_the_weights_of_threads_and_resumes_without_the_cluster(address, tmp_path):
    iterate(small_ppo(cluster=address), 2).save(tmp_path / "ppo.h5")
    resumed = fastrl.load(tmp_path / "ppo.h5")
    assert "Ray" not in repr(resumed)
    iterate(resumed, 1).save(tmp_path / "ppo.h5")
    assert_same_run(iterate(fastrl.load(tmp_path / "ppo.h5", cluster=address), 1), iterate(small_ppo(), 4))


def engines_and_actor(env, address, **options):
    engines = [open_engine(EnvSource(env), 3, 7, 1, cluster=cluster, **options) for cluster in (None, address)]
    return engines, actor_of(fastrl.Policy(*engines[0].spaces, hidden=(8,)))


@pytest.mark.parametrize("stepped", [False, True])
def test_batches_and_episodes_are_those_of_one_machine(address, stepped):
    engines, actor = engines_and_actor("CartPole-v1", address, stepped=stepped)
    for _ in range(2):
        np.testing.assert_equal(*(engine.collect(actor, 30) for engine in engines))
    np.testing.assert_equal(*(engine.state_dict() for engine in engines))
    population = unperturbed(actor, seeds.streams(np.random.default_rng(0), 9, 2))
    np.testing.assert_equal(*(engine.record(actor, population, 25) for engine in engines))


def test_parts_masks_and_logged_values_travel(address):
    engines, actor = engines_and_actor(compiled_maze(), address, info_keys=("arrival", "is_success"))
    population = unperturbed(actor, seeds.streams(np.random.default_rng(0), 9, 2))
    local, remote = (
        [engine.collect(actor, 31), engine.collect(actor, 31), engine.record(actor, population, 6)]
        for engine in engines
    )
    np.testing.assert_equal(remote, local)
    assert 0 < local[1][1][:, 1].mean() < 1


def test_gymnasium_episodes_stay_on_their_workers_until_one_is_lost(address, tmp_path):
    trigger = tmp_path / "die"
    engines, actor = engines_and_actor(lambda: Mortal(trigger), address, info_keys=["place"])
    for _ in range(2):
        np.testing.assert_equal(*(engine.collect(actor, 30) for engine in engines))
    expected, _ = engines[0].collect(actor, 30)
    trigger.touch()
    with pytest.warns(UserWarning, match="worker was lost"):
        batch, _ = engines[1].collect(actor, 30)
    kept = (batch.observations == expected.observations).all(axis=(0, 2))
    assert kept.tolist() in ([True, False, False], [False, True, True])
    assert (batch.episode_steps[0, ~kept] == 0).all()
    engines[1].close()


def test_an_environments_error_reaches_the_user(address):
    def broken():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: np.nan)

    agent = small_es(broken, cluster=address)
    with pytest.raises(fastrl.NonFiniteError, match="reward"):
        agent.learn()
    assert agent.steps == 0


@pytest.mark.parametrize(
    ("machines", "threaded", "expected"),
    [
        ([1, 1], True, (2, 1)),
        ([0], True, (1, 1)),
        ([0] + [40] * 25, True, (50, 20)),
        ([40] * 25, False, (1000, 1)),
        ([48, 64] * 10, True, (70, 16)),
    ],
)
def test_large_clusters_get_wider_tasks_that_fill_every_machine(machines, threaded, expected):
    assert seating(machines, threaded) == expected


def test_refusals(address):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        silent = f"127.0.0.1:{unused.getsockname()[1]}"
        for arguments, message in (
            ({"cluster": silent}, "no Ray cluster answers"),
            ({"cluster": "locl"}, "HOST:PORT"),
            ({"cluster": True}, "HOST:PORT"),
            ({"cluster": address, "env": gymnasium.make("CartPole-v1"), "num_envs": 1}, "factory"),
            ({"cluster": address, "env": lambda: (unused, gymnasium.make("CartPole-v1"))[1]}, "cannot be sent"),
        ):
            with pytest.raises((ValueError, TypeError), match=message):
                small_es(**arguments)
    small_es(cluster=address)
    with pytest.raises(ValueError, match="has joined Ray"):
        small_es(cluster="local")
    with pytest.raises(ValueError, match="DQN does not run on a cluster"):
        fastrl.DQN("CartPole-v1", cluster=address)


SEEDS = f"train es Pendulum-v1 {TINY} --total-steps 3200 --eval-episodes 1"


@pytest.mark.parametrize(("flags", "heading"), [("", "2 at a time on the cluster"), ("--jobs 1", "seed 2 (3 of 3)")])
def test_seeds_on_a_cluster_are_the_runs_that_they_would_be_alone(cli, address, flags, heading):
    status, out, err = cli(f"{SEEDS} --seeds 0-2 --cluster {address} --out far {flags}")
    assert (status, heading in err, "across 3 seeds" in out) == (0, True, True), err
    cli(f"{SEEDS} --seed 2 --out alone")
    assert_same_run(fastrl.load("far/seed-2"), fastrl.load("alone"))


def test_seeds_need_their_files_on_every_machine(cli, address, tmp_path, monkeypatch):
    monkeypatch.setattr("fastrl.cli.placement._files_among", lambda _: [tmp_path / "only-here.h5"])
    assert "only-here.h5" in refusal(cli(f"train dqn CartPole-v1 --seeds 0,1 --cluster {address}"))
    assert os.listdir() == []
    status, _, err = cli(f"{SEEDS} --seeds 0,1 --cluster {address}")
    assert (status, "warning: the seeds train in turn" in err) == (0, True)


def test_trials_on_a_cluster_score_as_they_would_here(cli, address):
    pytest.importorskip("optuna")
    study = f"{SEEDS.replace('train', 'tune')} --trials 2 --trial-seeds 1 --check-seeds 0 --jobs 1"
    status, _, err = cli(f"{study} --cluster {address} --out far")
    assert (status, "1 at a time on the cluster" in err) == (0, True), err
    cli(f"{study} --out here")
    far, here = (np.genfromtxt(f"{name}/trials.csv", delimiter=",", usecols=2)[1:] for name in ("far", "here"))
    assert (far.tolist(), len(set(far))) == (here.tolist(), 2)


# Last, since the cluster is one node short afterwards.
def test_a_lost_node_changes_nothing(nodes):
    settings = {"env": "Pendulum-v1", "population": 2048, "hidden": (64, 64)}
    remote = iterate(small_es(cluster=nodes.address, **settings), 1)
    killer = threading.Timer(0.02, nodes.remove_node, [*nodes.worker_nodes, False])
    killer.start()
    while killer.is_alive():
        iterate(remote, 1)
    assert_same_run(iterate(remote, 1), iterate(small_es(**settings), remote.updates))
    assert not nodes.worker_nodes
