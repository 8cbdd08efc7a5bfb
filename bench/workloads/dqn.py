"""DQN with 128 updates every 256 steps.

Double Q-learning is off, as it is in SBX.
"""

from workloads._off_policy import OffPolicyWorkload

TARGET = 14
_WORKLOAD = OffPolicyWorkload("DQN", "CartPole-v1", batch_size=64, train_every=256, gradient_steps=128, steps=5120)
ours, PEERS = _WORKLOAD.ours, {"sbx": _WORKLOAD.sbx}
