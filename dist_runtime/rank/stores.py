"""torch's key-value store: rank 0 serves one per port for the life of its process.

torch would serve a new one for each group. A rank that is quick to make its second group then reaches
the first group's server and reads its stale keys. Here each group gets fresh keys in the same store.
"""

import atexit
import contextlib
import os
import socket
import uuid
from collections import Counter
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from dist_runtime.compat import torch_patches, torch_versions
from dist_runtime.errors import RendezvousError, StartupError
from dist_runtime.protocol import placement
from dist_runtime.rank import collectives, link
from dist_runtime.system import backoff, files, processes
from dist_runtime.system.network import LOOPBACK

T = TypeVar("T")

JOINING = "the start of the process group"

_LINGER_S = 5
_CONNECTIONS_PER_RANK = 5  # the group's, NCCL's watchdog's, the checkpoints', and two for the stop agreement

_open: dict[tuple[int, int, bool], dist.TCPStore] = {}
_times_used: Counter[str] = Counter()
_life: dict[int, int] = {}  # by process


def store_for_a_group(
    hostname: str, port: int, rank: int, world_size: int, timeout: timedelta, use_libuv: bool = True
) -> dist.Store:
    """What the app's own `init_process_group()` calls get in place of a new server."""
    with collectives.joining(JOINING, world_size):
        return fresh_store(hostname, port, rank, world_size, timeout, use_libuv)


def fresh_store(
    hostname: str, port: int, rank: int, world_size: int, timeout: timedelta, use_libuv: bool = True
) -> dist.Store:
    """Unused keys in the store on this port, which rank 0 starts if need be."""
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    key = (os.getpid(), port, serves)
    if key not in _open:
        if serves:
            processes.allow_open_files(_CONNECTIONS_PER_RANK * world_size)
        else:
            _refuse_loopback(hostname, world_size)
            _await_server(hostname, port, timeout)
        _open[key] = _connect(hostname, port, serves, timeout, use_libuv)
        atexit.register(_leave, key, world_size)
    return _fresh_keys(_open[key], f"group/{port}", rank, world_size)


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
    """The list that `append` has built under this key."""
    return [files.decode(line, kind) for line in store.get(key).splitlines()] if store.check([key]) else []


def arrive(store: dist.Store, key: str, value: object, world_size: int) -> bool:
    """Add this rank's value to the list under `key`. True on the last rank to do so."""
    append(store, key, value)
    return store.add(f"{key}/count", 1) == world_size


def barrier(store: dist.Store, key: str, value: object, world_size: int, *, waits: bool = True) -> None:
    """`arrive`, and wait for the others. Raises DistStoreError when the store's timeout runs out."""
    if arrive(store, key, value, world_size):
        store.set(f"{key}/all", "")
    if waits:
        store.wait([f"{key}/all"])


def delete_barrier(store: dist.Store, key: str) -> None:
    """Remove the keys of a barrier that all ranks have left."""
    for name in (key, f"{key}/count", f"{key}/all"):
        store.delete_key(name)


def of_this_run(purpose: str) -> tuple[dist.Store, int, int]:
    """Fresh keys for one purpose, with our rank and the world's size. All ranks ask in the same order."""
    if dist.is_initialized():
        store, rank, size = torch_patches.default_store(), dist.get_rank(), dist.get_world_size()
    elif (place := placement.detect(os.environ)).world_size == 1:
        store, rank, size = dist.HashStore(), 0, 1
    elif "MASTER_PORT" in os.environ:
        rank, size = place.rank, place.world_size
        store = fresh_store(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), rank, size, timedelta(hours=1)
        )
    else:
        raise StartupError("The ranks have not met yet. Call dist_runtime.init() first.")
    return _fresh_keys(torch_versions.clone(store), purpose, rank, size), rank, size


def restarts_under_torchrun() -> int:
    """How often torchrun has restarted the ranks.

    Each of torchrun's agents counts only its own failures, so its variable differs between nodes.
    """
    return (
        _life[os.getpid()] if os.getpid() in _life else int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    )


def _fresh_keys(store: dist.Store, purpose: str, rank: int, world_size: int) -> dist.Store:
    if (
        os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        and world_size > 1
        and os.getpid() not in _life
    ):
        _life[os.getpid()] = _agree_on_life(dist.PrefixStore("dist_runtime/life", store), rank, world_size)
    name = f"{purpose}/{world_size}"
    _times_used[name] += 1
    prefix = f"dist_runtime/{_life.get(os.getpid(), 0)}/{name}/{_times_used[name]}"
    return torch_versions.PrefixStore(prefix, store)


def _agree_on_life(store: dist.Store, rank: int, world_size: int) -> int:
    """Agree on the number of this restart, since torchrun's store outlives its restarts.

    Rank 0 chooses it, and answers each rank by name.
    """
    if rank != 0:
        name = uuid.uuid4().hex
        append(store, "names", name)
        life = int(store.get(f"to/{name}"))
        append(store, f"{life}/heard", rank)
        return life
    life = max(store.add("count", 1) - 1, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))
    store.set("count", str(life + 1))
    answered, timeout_s = 0, store.timeout.total_seconds()  # type: ignore[attr-defined]
    for _ in backoff.tries(timeout_s):
        if not (missing := set(range(1, world_size)).difference(read_all(store, f"{life}/heard", int))):
            return life
        names = read_all(store, "names", str)
        for name in names[answered:]:
            store.set(f"to/{name}", str(life))
        answered = len(names)
    raise RendezvousError(f"Ranks {sorted(missing)[:32]} did not call init() within {timeout_s:.0f} s.")


def _refuse_loopback(host: str, world_size: int) -> None:
    place = placement.detect(os.environ)
    if (
        host in ("localhost", LOOPBACK)
        and place.node_rank > 0
        and world_size == place.world_size
        and link.current()
    ):
        raise StartupError(
            f"The app has set MASTER_ADDR to {host}, but rank 0 is on another node. Leave it as it is."
        )


def _await_server(host: str, port: int, timeout: timedelta) -> None:
    """Wait until the store's server listens.

    torch's own retries back off from half a second, which every start would pay.
    """
    for _ in backoff.tries(timeout.total_seconds()):
        try:
            socket.create_connection((host, port), timeout=5).close()
            return
        except OSError as error:
            why = str(error)
    raise RendezvousError(
        f"Rank 0 did not answer at {host}:{port} within {timeout.total_seconds():.0f} s ({why}). Check "
        "that it started, that it joins the process group too, and that no firewall is in between."
    )


def _leave(key: tuple[int, int, bool], world_size: int) -> None:
    """At exit, keep rank 0's server up for a moment, in case other ranks are still joining."""
    pid, _, serves = key
    if pid != os.getpid():
        return
    with contextlib.suppress(RuntimeError):
        _open[key].add("dist_runtime/left", 1)
        for _ in backoff.tries(_LINGER_S) if serves else ():
            if _open[key].add("dist_runtime/left", 0) >= world_size:
                return
