"""Sampling 256 of a million rows by priority, then updating their priorities."""

from workloads._replay import ReplayWorkload

TARGET, UNIT = 4, "calls"
_WORKLOAD = ReplayWorkload(prioritized=True)
ours, PEERS = _WORKLOAD.ours, {"cpprb": _WORKLOAD.cpprb}
