"""PPO with many environments and large minibatches."""

from workloads._ppo import PPOWorkload

TARGET = 3
_WORKLOAD = PPOWorkload("CartPole-v1", num_envs=64, rollout_steps=128, batch_size=1024, epochs=4, iterations=8)
ours, PEERS = _WORKLOAD.ours, {"rejax": _WORKLOAD.rejax}
