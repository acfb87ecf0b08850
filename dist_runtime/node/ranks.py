"""One task's ranks, as the supervisor holds them: through the template, and one link each."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

from dist_runtime.node.channel import MAX_LINE, Channel
from dist_runtime.node.messages import CLEAR, FORK, FromRank
from dist_runtime.node.post import Post
from dist_runtime.rank.messages import Assignment, Exited, Failed, Report, Stop
from dist_runtime.record.status import Failure
from dist_runtime.system import processes

_CLEAR_TIMEOUT_S = 2


class Ranks:
    def __init__(self, post: Post, env: dict[str, str], report: Callable[[FromRank], None]) -> None:
        self._post, self._env, self._report = post, env, report
        self._links: dict[Channel[Report], asyncio.Task[None]] = {}
        self._start_template()

    async def start(self, assignments: list[Assignment]) -> None:
        if self._template.poll() is not None:
            self._control.close()
            self._start_template()
        for assignment in assignments:
            ours, theirs = socket.socketpair()
            # If the template has died, the link closes unused and says so.
            with theirs, contextlib.suppress(OSError):
                socket.send_fds(self._control, [FORK], [theirs.fileno()])
            link = Channel[Report](*await asyncio.open_connection(sock=ours, limit=MAX_LINE), Report)
            link.send(assignment)
            self._links[link] = asyncio.create_task(self._relay(assignment.rank, link))

    def ask_to_stop(self) -> None:
        for link in self._links:
            link.send(Stop())

    async def clear(self) -> None:
        """End the ranks and all that they started. What they say from here on is not passed on."""
        links, self._links = self._links, {}
        for link, relay in links.items():
            relay.cancel()
            link.close()
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            self._control.send(CLEAR)
            answer = asyncio.get_running_loop().sock_recv(self._control, 1)
            if await asyncio.wait_for(answer, _CLEAR_TIMEOUT_S):
                return
        self._kill_everything()

    def close(self) -> None:
        self._kill_everything()
        self._control.close()

    def _kill_everything(self) -> None:
        processes.kill_descendants()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._template.wait(1)

    def _start_template(self) -> None:
        layout = self._post.batch.layout
        gpus = layout.ranks_per_task * layout.gpus_per_rank if layout.device == "cuda" else 0
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        command = [
            sys.executable,
            "-u",
            *self._post.sweep.python_flags,
            *processes.entry_arguments("dist_runtime.node.template"),
            *map(str, (theirs.fileno(), gpus, int(self._post.batch.policy.preload))),
        ]
        with theirs, processes.signal_mask(signal.SIG_BLOCK, processes.NOTICES):
            self._template = subprocess.Popen(command, env=self._env, pass_fds=[theirs.fileno()])

    async def _relay(self, rank: int, link: Channel[Report]) -> None:
        while (report := await link.receive()) is not None:
            if isinstance(report, Exited):
                # All else on the link came from faulthandler, as the rank crashed.
                last_words = link.junk.decode(errors="replace").strip()
                self._report(FromRank(rank, Exited(report.status, last_words)))
                return
            self._report(FromRank(rank, report))
        what = "lost the process that starts its ranks; the job's log may say why"
        self._report(FromRank(rank, Failed(Failure(host=socket.gethostname(), what=what))))
