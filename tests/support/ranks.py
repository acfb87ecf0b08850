"""A function as a world of real processes with no supervisor, forked so that it starts in milliseconds."""

import atexit
import logging
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
from dataclasses import dataclass, field

import cloudpickle

from dist_runtime.system.network import LOOPBACK, reserve_port

_FORKS = multiprocessing.get_context("forkserver")
# Installed packages only, since the fork server does not have pytest's sys.path.
_FORKS.set_forkserver_preload(
    [
        "pytest",
        "cloudpickle",
        "dist_runtime.rank.checkpoint.checkpointer",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
    ]
)


@dataclass
class Ending:
    value: object = None
    error: BaseException | None = None
    traceback: str = ""
    log: list = field(default_factory=list)
    exit_code: int | None = None


def run_ranks(count, folder, function):
    """How each rank ended."""
    port = reserve_port()
    pipes = [_FORKS.Pipe(duplex=False) for _ in range(count)]
    # The fork server keeps the environment that it was started with.
    shared = {name: value for name, value in os.environ.items() if name.startswith("GPU_LAB_")}
    shared |= {"WORLD_SIZE": str(count), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port.number)}
    shared |= {"NCCL_SOCKET_IFNAME": "lo"}
    # NCCL lets ranks share a GPU if it takes them for different hosts.
    envs = [shared | {"RANK": str(rank), "NCCL_HOSTID": f"host-{rank}"} for rank in range(count)]
    ranks = [
        _FORKS.Process(target=_rank, args=[cloudpickle.dumps(function), folder, env, end])
        for env, (_, end) in zip(envs, pipes, strict=True)
    ]
    try:
        for rank, (_, end) in zip(ranks, pipes, strict=True):
            rank.start()
            end.close()
        return [_ending(rank, pipe) for rank, (pipe, _) in zip(ranks, pipes, strict=True)]
    finally:
        port.release()
        for rank in filter(lambda rank: rank.is_alive(), ranks):
            rank.kill()


def values_of(count, folder, function):
    endings = run_ranks(count, folder, function)
    for ending in endings:
        assert (ending.error, ending.exit_code) == (None, 0), ending.traceback
    return [ending.value for ending in endings]


def _ending(rank, pipe):
    try:
        ending = pickle.loads(pipe.recv_bytes())
    except EOFError:
        ending = Ending()
    rank.join()
    ending.exit_code = rank.exitcode
    return ending


def _rank(function, folder, env, pipe):
    import torch

    from dist_runtime.rank import metric_log
    from dist_runtime.rank.checkpoint import occupancy

    if sys.version_info >= (3, 13):  # its multiprocessing drops the exit handlers of preloaded modules
        atexit.register(metric_log._close)
        atexit.register(occupancy.leave)
    os.chdir(folder)
    os.environ.update(env)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    ending = Ending()
    handler = logging.Handler()
    handler.emit = lambda record: ending.log.append(record.getMessage())
    logging.getLogger("dist_runtime").addHandler(handler)
    try:
        ending.value = pickle.loads(function)()
    except BaseException as error:
        ending.error, ending.traceback = error, traceback.format_exc()
    # As an interpreter ends, which a multiprocessing child does not.
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    pipe.send_bytes(cloudpickle.dumps(ending))
