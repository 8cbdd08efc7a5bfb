"""PPO with the usual defaults: one environment and small minibatches."""

from workloads._ppo import PPOWorkload

TARGET = 3
_WORKLOAD = PPOWorkload("CartPole-v1", num_envs=1, rollout_steps=2048, batch_size=64, epochs=10, iterations=8)
ours, PEERS = _WORKLOAD.ours, {"rejax": _WORKLOAD.rejax}
