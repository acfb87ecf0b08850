"""How the ranks of `init()` find each other, with no guessed host or port.

A supervisor or torchrun hands them rank 0's address. Under srun and the stock launchers nobody does, so
rank 0 opens a free port and writes its address to a file that the nodes share.
"""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from msgspec import Struct

from dist_runtime.errors import RendezvousError, StartupError
from dist_runtime.protocol import endpoint
from dist_runtime.protocol.placement import Placement, in_parallel_step, step_hosts
from dist_runtime.rank import collectives, stores
from dist_runtime.system import backoff, files, network


class _Arrival(Struct, frozen=True):
    rank: int
    node_rank: int
    master_address: str


class _Welcome(Struct, frozen=True):
    master_address: str
    output_dir: str


def meet(place: Placement, output_dir: Path, work_dir: Path, timeout: timedelta) -> tuple[dist.Store, Path]:
    """Wait for all ranks. Returns a store with no keys from any earlier group, and rank 0's output folder."""
    env = os.environ
    if place.world_size == 1:
        return dist.HashStore(), output_dir
    with collectives.joining(stores.JOINING, place.world_size), contextlib.ExitStack() as until_all_met:
        if not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")):
            path = _endpoint_file(env, work_dir)
            if place.rank == 0:
                address, port = until_all_met.enter_context(_publish(path, place, timeout))
            else:
                address, port = _look_up(path, timeout)
            env.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        env.update(place.as_environment())
        address, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        store = stores.fresh_store(address, port, place.rank, place.world_size, timeout)
        store.set_timeout(timeout)
        welcome = _call_the_roll(store, place, output_dir, timeout)
    # gloo would advertise whatever the host name resolves to, Debian's 127.0.1.1 included.
    if interface := network.interface_towards(welcome.master_address):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
    return store, Path(welcome.output_dir)


def _endpoint_file(env: Mapping[str, str], work_dir: Path) -> Path:
    if "SUBMITIT_LOCAL_JOB_ID" in env:
        # The tasks of one life of a local job share a parent.
        step = f"{env['SUBMITIT_LOCAL_JOB_ID']}-{os.getppid()}"
    elif in_parallel_step(env):
        step = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}-{env.get('SLURM_RESTART_COUNT', 0)}"
    else:
        raise StartupError("RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Set all four.")
    folder = work_dir if os.access(work_dir, os.W_OK) else Path.home()
    return folder / f".dist-runtime-{step}.json"


@contextlib.contextmanager
def _publish(path: Path, place: Placement, timeout: timedelta) -> Iterator[tuple[str, int]]:
    addresses = network.own_addresses() if place.num_nodes > 1 else [network.LOOPBACK]
    server = stores.serve_on_free_port(addresses[0], timeout)
    endpoint.Endpoint(addresses, server.port).publish(path)
    try:
        yield addresses[0], server.port
    finally:
        path.unlink(missing_ok=True)


def _look_up(path: Path, timeout: timedelta) -> tuple[str, int]:
    found = None
    for _ in backoff.tries(timeout.total_seconds()):
        if found := endpoint.look_up(path):
            for address in found.addresses_to_try():
                with contextlib.suppress(OSError), socket.create_connection((address, found.port), timeout=3):
                    return address, found.port
    if found:
        raise StartupError(
            f"Rank 0 on {found.host} cannot be reached at port {found.port} of {found.addresses}."
        )
    raise StartupError(
        f"Rank 0 did not call init() within {timeout.total_seconds():.0f} s, or {path.parent} is not shared "
        f"between the nodes ({', '.join(step_hosts(os.environ))}). "
        "Start in a shared folder, or set MASTER_ADDR and MASTER_PORT."
    )


def _call_the_roll(store: dist.Store, place: Placement, output_dir: Path, timeout: timedelta) -> _Welcome:
    address = network.resolve_first(os.environ["MASTER_ADDR"])
    try:
        stores.barrier(store, "arrivals", _Arrival(place.rank, place.node_rank, address), place.world_size)
    except dist.DistStoreError:
        raise RendezvousError(
            _who_is_missing(stores.read_all(store, "arrivals", _Arrival), place, timeout)
        ) from None
    if place.rank == 0:
        # On rank 0's own node, MASTER_ADDR may resolve to a loopback address that is of no use to gloo.
        outside = (seen.master_address for seen in stores.read_all(store, "arrivals", _Arrival))
        address = next((seen for seen in outside if not network.is_loopback(seen)), address)
        store.set("welcome", files.encode(_Welcome(address, str(output_dir))).decode())
    return files.decode(store.get("welcome"), _Welcome)


def _who_is_missing(arrivals: list[_Arrival], place: Placement, timeout: timedelta) -> str:
    ranks = sorted(set(range(place.world_size)) - {arrival.rank for arrival in arrivals})
    nodes = sorted(set(range(place.num_nodes)) - {arrival.node_rank for arrival in arrivals})
    hosts = step_hosts(os.environ)
    names = [hosts[node] if len(hosts) == place.num_nodes else f"node {node}" for node in nodes]
    silent = f"; nothing came from {', '.join(names)}" if names else ""
    return (
        f"Ranks {ranks[:32]} did not call init() within {timeout.total_seconds():.0f} s{silent}. "
        "Every rank must call it. If they are merely slow, pass a larger timeout_s."
    )
