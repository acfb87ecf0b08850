"""Which collectives this rank has joined and which it waits in, as evidence of who holds up whom.

Under NCCL a stack does not show that: a collective returns at once, and the rank waits later, in the app's
own `.item()`. So a thread reads the groups' sequence numbers and NCCL's flight recorder. It reports only
while the rank stands still, and never imports torch.
"""

import contextlib
import json
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Collectives, GroupProgress, Quiet
from dist_runtime.record.status import Failure
from dist_runtime.system import processes

_LOOK_EVERY_S = 2
_C10D = "torch.distributed.distributed_c10d"
_BLOCKING_MODULES = (_C10D, "torch.distributed.utils")  # the second has the start of DDP
_SEND_OR_RECV = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")

_through_the_store: dict[str, GroupProgress] = {}


@contextlib.contextmanager
def joining(operation: str, size: int) -> Iterator[None]:
    """Count an exchange of our own that needs all `size` ranks as a collective."""
    key = _key(operation, size)
    before = _through_the_store.get(key, GroupProgress(size, 0))
    _through_the_store[key] = GroupProgress(size, before.joined + 1, operation, is_ours=True)
    try:
        yield
    finally:
        _through_the_store[key] = replace(_through_the_store[key], pending="")


def report_when_quiet(send: Callable[[Quiet], None], describe: Callable[[Exception], Failure]) -> None:
    """Start the thread that reports this rank's collectives whenever it stands still."""

    def watch() -> None:
        position: object = None
        reported = None
        while True:
            time.sleep(_LOOK_EVERY_S)
            before, position = position, _position()
            found = look() if position == before else None
            if found is not None and found.is_leaving and (error := _main_threads_exception()):
                found = replace(found, unwinding=describe(error))
            if found != reported:
                send(Quiet(reported := found))

    processes.start_thread(watch, "dist-runtime-collectives", blocked=signal.valid_signals())


def look() -> Collectives | None:
    """This rank's collectives as they are now, or None if torch does not tell."""
    try:
        return _look()
    except Exception:  # these are private parts of torch, read while the app may be taking them down
        return None


def _position() -> object:
    """A cheap value that changes with each step and each collective."""
    with contextlib.suppress(Exception):
        return progress.own.beats, dict(_through_the_store), _live_nccl_groups()
    return None


def _look() -> Collectives:
    nccl = _live_nccl_groups()
    # The whole recording takes milliseconds to read. A destroyed group is known only from there.
    is_needed = not nccl or _read_recorder(only_pending=True).get("entries")
    recorded, awaited = _summarise(_read_recorder(only_pending=False) if is_needed else {})
    for key, group in recorded.items():
        nccl[key] = replace(group, joined=nccl.get(key, group).joined)
    groups = _through_the_store | nccl
    call = _main_threads_call()
    is_leaving = call == "destroy_process_group"
    # NCCL starts inside a group's first call, before the recorder has an entry for it.
    if not is_leaving:
        groups = {key: replace(group, pending=group.pending or call) for key, group in groups.items()}
    return Collectives({key: group for key, group in groups.items() if group.size > 1}, awaited, is_leaving)


def _live_nccl_groups() -> dict[str, GroupProgress]:
    if (c10d := sys.modules.get(_C10D)) is None or not c10d.is_nccl_available():
        return {}
    found = {}
    for group, (backend, _) in list(c10d._world.pg_map.items()):
        if backend != "gloo" and (device := c10d.torch.device("cuda")) in group._device_types:
            nccl = group._get_backend(device)
            if isinstance(nccl, c10d.ProcessGroupNCCL):
                joined = nccl._get_sequence_number_for_group()
                found[_key(group.group_name, group.size())] = GroupProgress(group.size(), joined)
    return found


def _read_recorder(only_pending: bool) -> dict[str, Any]:
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_nccl_trace", None)
    return dict(pickle.loads(dump(True, False, only_pending))) if dump else {}


def _summarise(recording: dict[str, Any]) -> tuple[dict[str, GroupProgress], list[tuple[int, str]]]:
    """The groups, and the peer of each send and recv that is pending."""
    members = {name: json.loads(group["ranks"]) for name, group in recording.get("pg_config", {}).items()}
    joined: dict[str, int] = {}
    pending: dict[str, list[str]] = {}
    for entry in recording.get("entries", []):
        name = entry["process_group"][0]
        joined[name] = entry["collective_seq_id"]
        if entry["state"] == "completed" or entry["retired"]:
            # The parts of a batch are never marked, but the batch's own entry follows them.
            pending[name] = []
        else:
            pending.setdefault(name, []).append(entry["profiling_name"].removeprefix("nccl:"))
    groups, awaited = {}, []
    for name, operations in pending.items():
        messages = filter(None, map(_SEND_OR_RECV.fullmatch, operations))
        awaited += [(members[name][int(message[2])], message[1]) for message in messages]
        first = next((each for each in operations if not each.startswith(("send", "recv", "coalesced"))), "")
        groups[_key(name, len(members[name]))] = GroupProgress(len(members[name]), joined[name], first)
    return groups, list(dict.fromkeys(awaited))


def _main_threads_exception() -> Exception | None:
    found: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    return error if isinstance(error, Exception) else None


def _main_threads_call() -> str:
    """The function of torch.distributed that the main thread is in, if any."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    calls = [frame.f_code.co_name for frame in frames if frame.f_globals.get("__name__") in _BLOCKING_MODULES]
    return calls[-1] if calls else ""


def _key(name: str, size: int) -> str:
    # With the size, since a new default group on fewer ranks has the name of the last.
    return f"{name}/{size}"
