"""Keeps gloo and the rendezvous store off the network: left alone, both listen where other machines can reach."""

from __future__ import annotations

import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from drygpu.machine import patch
from drygpu.settings import LOOPBACK

STORE_PARAMETERS = """host_name port world_size is_master timeout wait_for_workers multi_tenant master_listen_fd
    use_libuv""".split()


def install() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["TP_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    patch.wrap(dist.TCPStore, "__init__", _on_loopback)


def _on_loopback(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def __init__(self: Any, *positional: Any, **named: Any) -> None:
        given = dict(zip(STORE_PARAMETERS, positional, strict=False)) | named
        host, port = given.get("host_name"), given.get("port")
        if not isinstance(host, str) or not isinstance(port, int) or len(given) != len(positional) + len(named):
            return original(self, *positional, **named)  # the arguments are wrong, and torch says how
        if _is_this_machine(host):
            given["host_name"] = LOOPBACK
        if given.get("is_master") and given.get("master_listen_fd") is None and (listener := _listen(port)):
            given["port"] = listener.getsockname()[1]
            given["master_listen_fd"] = listener.detach()
        original(self, **given)

    return __init__


def _listen(port: int) -> socket.socket | None:
    """None if the port is taken: torch then shares the server that it has there, or fails in its own words."""
    try:
        return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    except (OSError, OverflowError):
        return None


def _is_this_machine(host: str) -> bool:
    if host in (LOOPBACK, "localhost", socket.gethostname()):
        return True
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        return False
    return True
