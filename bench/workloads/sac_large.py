"""SAC with 256x256 networks, minibatches of 256 and one update after every step."""

from workloads._off_policy import OffPolicyWorkload

TARGET = 1.6
_WORKLOAD = OffPolicyWorkload("SAC", "Pendulum-v1", 256, train_every=1, gradient_steps=1, steps=100, hidden=(256, 256))
ours, PEERS = _WORKLOAD.ours, {"sbx": _WORKLOAD.sbx, "stable_baselines3": _WORKLOAD.sb3}
