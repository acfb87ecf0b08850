"""Starting processes of our own, and leaving none behind."""

import contextlib
import ctypes
import resource
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import psutil

from dist_runtime.system import backoff

NOTICES = frozenset({signal.SIGTERM, signal.SIGUSR2, signal.SIGINT})

# A killed process with much pinned memory can take half a minute to go, and a node's ranks go together.
SLOWEST_DEATH_S = 120

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def entry_arguments(module: str) -> list[str]:
    """Arguments by which Python calls `module.main()`.

    Unlike `-m`, they keep the working folder off the import path, where a user's `queue.py` would
    replace the real one, and they hold notices back until there is a handler.
    """
    numbers = sorted(map(int, NOTICES))
    return [
        "-c",
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"import signal; signal.pthread_sigmask(signal.SIG_BLOCK, {numbers}); "
        f"from {module} import main; main()",
    ]


@contextlib.contextmanager
def signal_mask(how: int, signals: Iterable[int]) -> Iterator[None]:
    """Block or unblock signals in this thread, and so in the threads and processes that it starts."""
    before = signal.pthread_sigmask(how, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def handling(signals: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handle signals inside the block. Only the main thread can, so in any other this does nothing."""
    may_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in signals if may_handle}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def start_thread(
    work: Callable[[], None], name: str, *, daemon: bool = True, blocked: Iterable[int] = NOTICES
) -> threading.Thread:
    """Start a thread that never takes the `blocked` signals, so that they go to the app's threads."""
    thread = threading.Thread(target=work, name=name, daemon=daemon)
    with signal_mask(signal.SIG_BLOCK, blocked):
        thread.start()
    return thread


def signal_on_parent_death(number: int) -> None:
    """Have the kernel send this process a signal when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def signal_main_thread(pid: int, number: int) -> None:
    """Signal a process's main thread.

    Any thread may take a process's signal, and the main one would meanwhile run on.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "tgkill"):  # from glibc 2.30
        libc.tgkill(pid, pid, int(number))
    else:
        libc.kill(pid, int(number))


def allow_open_files(count: int) -> None:
    """Raise the limit on open files by `count`. Most shells allow only 1,024, and SLURM hands that on."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, count + 1024)), hard))


def adopt_orphans() -> None:
    """Keep every descendant a descendant, also when its parent dies or it turns daemon."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(timeout_s: float) -> bool:
    """SIGKILL everything below this process. False if some live on: one stuck in the kernel cannot die."""
    for _ in backoff.tries(timeout_s):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if not any(map(_is_alive, descendants)):
            return True
    return False


def await_deaths(pids: Iterable[int], timeout_s: float) -> bool:
    """Wait until these processes are gone. False if some live on."""
    since, waited_for = time.time(), list(pids)
    return any(not any(lives_since(pid, since) for pid in waited_for) for _ in backoff.tries(timeout_s))


def _is_alive(process: psutil.Process) -> bool:
    try:
        # The first thread turns zombie while the others still hold files and ports.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def lives_since(pid: int, moment: float) -> bool:
    """Whether the process that had this id at that moment is still there."""
    try:
        process = psutil.Process(pid)
        return process.create_time() < moment + 2 and _is_alive(process)
    except psutil.Error:
        return False


def describe_exit(status: int) -> str:
    """Words for an exit status in `subprocess`'s form."""
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
