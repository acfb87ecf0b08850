"""torch's key-value store: rank 0 serves one per port for the life of its process.

torch would serve a new one for each group. A rank that is quick to make its second group then reaches
the first group's server and reads its stale keys. Here each group gets fresh keys in the same store.
"""

import atexit
import contextlib
import os
import socket
import sys
import time
from collections import Counter
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from dist_runtime.errors import StartupError
from dist_runtime.rank import placement
from dist_runtime.record import files

T = TypeVar("T")

_LINGER_S = 5

_open: dict[tuple[int, int, bool], dist.TCPStore] = {}
_times_used: Counter[str] = Counter()


def take_over_rendezvous() -> None:
    """Make the app's own `init_process_group()` calls use `fresh_store`."""
    vars(sys.modules["torch.distributed.rendezvous"])["_create_c10d_store"] = fresh_store


def fresh_store(
    hostname: str, port: int, rank: int, world_size: int, timeout: timedelta, use_libuv: bool = True
) -> dist.Store:
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    key = (os.getpid(), port, serves)
    if key not in _open:
        if not serves:
            _await_server(hostname, port, timeout)
        _open[key] = _connect(hostname, port, serves, timeout, use_libuv)
        atexit.register(_leave, key, world_size)
    return dist.PrefixStore(_fresh_prefix(f"group/{port}/{world_size}"), _open[key])


def _connect(host: str, port: int, serves: bool, timeout: timedelta, use_libuv: bool) -> dist.TCPStore:
    return dist.TCPStore(
        host, port, None, serves, timeout, wait_for_workers=False, multi_tenant=True, use_libuv=use_libuv
    )


def serve_on_free_port(address: str, timeout: timedelta) -> dist.TCPStore:
    """A server that `fresh_store` shares for as long as it is kept."""
    return _connect(address, 0, True, timeout, True)


def append(store: dist.Store, key: str, value: object) -> None:
    """Add to a list that is kept under one key, as JSON lines."""
    store.append(key, files.encode(value).decode() + "\n")  # type: ignore[attr-defined]


def read_all(store: dist.Store, key: str, kind: type[T]) -> list[T]:
    return [files.decode(line, kind) for line in store.get(key).splitlines()] if store.check([key]) else []


def clone(store: dist.Store) -> dist.Store:
    """The same keys over a connection of its own."""
    copy: dist.Store = store.clone()  # type: ignore[attr-defined]
    return copy


def of_this_run(purpose: str) -> tuple[dist.Store, int, int]:
    """Fresh keys for one purpose, with our rank and the world's size. All ranks ask in the same order."""
    if dist.is_initialized():
        store, rank, size = dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()
    elif (place := placement.detect(os.environ)).world_size == 1:
        store, rank, size = dist.HashStore(), 0, 1
    elif "MASTER_PORT" in os.environ:
        rank, size = place.rank, place.world_size
        store = fresh_store(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), rank, size, timedelta(hours=1)
        )
    else:
        raise StartupError("The ranks have not met yet. Call dist_runtime.init() first.")
    return dist.PrefixStore(_fresh_prefix(f"{purpose}/{size}"), clone(store)), rank, size


def _fresh_prefix(name: str) -> str:
    _times_used[name] += 1
    # torchrun's store also outlives its restarts.
    return f"dist_runtime/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/{_times_used[name]}"


def _await_server(host: str, port: int, timeout: timedelta) -> None:
    """torch's own retries back off from half a second, which every start would pay."""
    started = time.monotonic()
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
            return
        except OSError as error:
            waited = time.monotonic() - started
            if waited > timeout.total_seconds():
                raise StartupError(
                    f"Rank 0 did not answer at {host}:{port} within {waited:.0f} s ({error}). Check that it "
                    "started, that it joins the process group too, and that no firewall is in between."
                ) from None
            time.sleep(min(1, 0.005 + waited / 20))


def _leave(key: tuple[int, int, bool], world_size: int) -> None:
    """The server outlives a rank 0 that finishes first, by as long as peers may need to finish joining."""
    pid, _, serves = key
    if pid != os.getpid():
        return
    deadline = time.monotonic() + _LINGER_S
    with contextlib.suppress(RuntimeError):
        left = _open[key].add("dist_runtime/left", 1)
        while serves and left < world_size and time.monotonic() < deadline:
            time.sleep(0.01)
            left = _open[key].add("dist_runtime/left", 0)
