"""Thousands of ranks as threads, on a real store: `init()`'s roll call, and the agreement on a stop."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier, Event
from pathlib import Path

import torch.distributed as dist

from benchmarks.simulation import RANKS_PER_NODE
from dist_runtime.protocol.placement import Placement
from dist_runtime.rank import rendezvous, stores
from dist_runtime.rank.agreement import Agreement
from dist_runtime.system.network import LOOPBACK

_RANKS_PER_PROCESS = 128
_TIMEOUT = timedelta(minutes=5)


def measure(nodes: int) -> dict[str, tuple[float, float]]:
    """For each phase, its time and the CPU time of the store, which rank 0 would serve."""
    size, context = nodes * RANKS_PER_NODE, multiprocessing.get_context("fork")
    shares = [
        range(first, min(size, first + _RANKS_PER_PROCESS)) for first in range(0, size, _RANKS_PER_PROCESS)
    ]
    gate, over = context.Barrier(len(shares) + 1, timeout=_TIMEOUT.seconds), context.Event()
    pipes = [context.Pipe() for _ in shares]
    workers = [
        context.Process(target=_be_ranks, args=[share, size, theirs, gate, over], daemon=True)
        for share, (_, theirs) in zip(shares, pipes, strict=True)
    ]
    for worker in workers:  # before the store has threads
        worker.start()
    server = stores.serve_on_free_port(LOOPBACK, _TIMEOUT)
    for ours, _ in pipes:
        ours.send(server.port)
    found = {}
    for phase in ("roll call", "agreement"):
        gate.wait()
        started, cpu_s = time.monotonic(), time.process_time()
        gate.wait()
        found[phase] = time.monotonic() - started, time.process_time() - cpu_s
    stopped_at = set().union(*(ours.recv() for ours, _ in pipes))
    over.set()
    for worker in workers:
        worker.join()
    if len(stopped_at) != 1:
        raise RuntimeError(f"The ranks stopped at the steps {stopped_at}.")
    return found


def _be_ranks(ranks: range, size: int, pipe: Connection, gate: Barrier, over: Event) -> None:
    os.environ["MASTER_ADDR"], port = LOOPBACK, pipe.recv()
    threading.stack_size(2**18)

    def join(rank: int) -> dist.Store:
        store = dist.TCPStore(LOOPBACK, port, None, False, _TIMEOUT)
        place = Placement(rank, rank % RANKS_PER_NODE, rank // RANKS_PER_NODE, size, RANKS_PER_NODE)
        rendezvous._call_the_roll(store, place, Path(), _TIMEOUT)
        return store

    def stop(agreement: Agreement) -> int:
        agreement.want_stop()
        agreement.propose()
        while not agreement.must_stop:
            agreement.boundary()
        return agreement.calls

    with ThreadPoolExecutor(len(ranks)) as pool:
        gate.wait()
        joined = list(pool.map(join, ranks))
        gate.wait()
        agreements = [Agreement(store, rank, size) for rank, store in zip(ranks, joined, strict=True)]
        for rank, agreement in zip(ranks, agreements, strict=True):
            for _ in range(rank % 3):  # some are a step or two ahead
                agreement.boundary()
        gate.wait()
        steps = set(pool.map(stop, agreements))
        gate.wait()
    pipe.send(steps)
    over.wait()
    os._exit(0)
