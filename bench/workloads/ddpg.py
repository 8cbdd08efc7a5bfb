"""DDPG with 64 updates every 64 steps."""

from workloads._off_policy import OffPolicyWorkload

TARGET = 5
_WORKLOAD = OffPolicyWorkload("DDPG", "Pendulum-v1", batch_size=128, train_every=64, gradient_steps=64, steps=2560)
ours, PEERS = _WORKLOAD.ours, {"sbx": _WORKLOAD.sbx}
