"""Sampling 256 of a million rows."""

from workloads._replay import ReplayWorkload

TARGET, UNIT = 5, "calls"
_WORKLOAD = ReplayWorkload(prioritized=False)
ours, PEERS = _WORKLOAD.ours, {"cpprb": _WORKLOAD.cpprb}
