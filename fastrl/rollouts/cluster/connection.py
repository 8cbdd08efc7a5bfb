"""Starting or joining Ray, without the contacts with the outside that it makes by default.

A local cluster has no dashboard, usage reports or cloud detection. Ray keeps its logs in the temporary folder and a
token in ~/.ray.
"""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

from fastrl._base.extras import import_extra
from fastrl._base.threads import thread_count

_CONNECT_SECONDS = 10
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_joined: str | None = None


def _import_ray() -> ModuleType:
    return import_extra("ray", "ray", "cluster")


@contextlib.contextmanager
def staying_local() -> Iterator[None]:
    """Nodes that start meanwhile use loopback, report no usage and look for no cloud."""
    _import_ray()
    # Despite its name, the second makes any system skip the search for a route to 8.8.8.8.
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and the reports off, this server asks three clouds' metadata addresses where it is.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield
        added = {name: value for name, value in os.environ.items() if name.startswith("RAY_AUTH")}
    os.environ.update(added)


def _require_listener(address: str) -> None:
    """Ray itself would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"cluster must be 'local', 'auto' or HOST:PORT, got {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ValueError(f"no Ray cluster answers at {address}: {error}") from None


def connect(cluster: object) -> ModuleType:
    """The ray module, connected until the process ends."""
    global _joined
    if not isinstance(cluster, str):
        raise TypeError(f"cluster must be 'local', 'auto' or HOST:PORT, got {cluster!r}")
    if cluster not in ("local", "auto"):
        _require_listener(cluster)
    ray = _import_ray()
    if ray.is_initialized():
        address = ray.get_runtime_context().gcs_address
        if cluster not in ("auto", address, _joined):
            raise ValueError(f"cluster is {cluster!r}, but this process has joined Ray at {address}; 'auto' uses that")
        return ray
    if cluster == "local":
        with staying_local():
            ray.init("local", num_cpus=thread_count(None), include_dashboard=False, **_QUIET)
    else:
        try:
            ray.init(cluster, **_QUIET)
        except ConnectionError as error:
            raise ValueError(f"cannot join the Ray cluster {cluster!r}: {error}") from None
    _joined = cluster
    return ray
