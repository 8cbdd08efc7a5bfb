"""PPO with continuous actions and few epochs.

The player speeds up only the update. The rest is collection, advantages and Python, so even an update at the machine's
limit would make this workload only 1.4 times as fast.
"""

from workloads._ppo import PPOWorkload

TARGET = 3
_WORKLOAD = PPOWorkload("Pendulum-v1", num_envs=4, rollout_steps=1024, batch_size=256, epochs=2, iterations=16)
ours, PEERS = _WORKLOAD.ours, {"rejax": _WORKLOAD.rejax}
