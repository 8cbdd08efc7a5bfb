"""TQC with two critics of 25 quantiles, 256x256 networks, minibatches of 256 and one update after every step.

TQC shares its work among threads less well than SAC does, so its lead depends on the machine. Use --rounds 15.
"""

from workloads._off_policy import OffPolicyWorkload

TARGET = 1.6
IN_RELEASE = False
_WORKLOAD = OffPolicyWorkload("TQC", "Pendulum-v1", 256, train_every=1, gradient_steps=1, steps=100, hidden=(256, 256))
ours, PEERS = _WORKLOAD.ours, {"sbx": _WORKLOAD.sbx}
