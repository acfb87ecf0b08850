"""The thread that writes a run's metrics in batches."""

import contextlib
import ctypes
import functools
import logging
import math
import os
import threading
import time
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Reached
from dist_runtime.rank import link, warnings
from dist_runtime.rank.checkpoint.trainings import Trainings
from dist_runtime.rank.objective import RungWatcher
from dist_runtime.record import metrics
from dist_runtime.record.metrics import Line
from dist_runtime.system import files, processes

log = logging.getLogger(__name__)

MAX_BURST = 100_000  # calls
MAX_RATE = 200  # calls a second, once those are used up

_APPEND_EVERY_S = 0.1
_MOST_PENDING = 10**6
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

Call = tuple[int, dict[str, Any], int | None, bool, bool]  # `Line`'s first fields, and whether all are plain


class OnItsWay:
    """A GPU tensor's value, whose copy to the host is queued behind the work that makes it."""

    def __init__(self, tensor: Any) -> None:
        import torch

        self._device, self._copy = tensor.device, tensor.detach().to("cpu", non_blocking=True)
        self._copied = torch.cuda.Event(blocking=True)
        self._copied.record(torch.cuda.current_stream(self._device))

    def wait(self) -> int | float:
        import torch

        with torch.cuda.device(self._device):  # a new thread would open a context on GPU 0
            if torch.version.cuda and threading.current_thread() is not threading.main_thread():
                _ignore_graph_captures()
            self._copied.synchronize()
        value = self._copy.item()
        return value if isinstance(value, float) else int(value)


def _ignore_graph_captures() -> None:
    """Let this thread wait for an event while another captures a CUDA graph. By default both would fail."""
    _cuda_driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


@functools.cache
def _cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class MetricWriter:
    """Appends what is put into `pending` to the run's history, and keeps its latest values on record."""

    def __init__(self, output_dir: Path, run: Trainings) -> None:
        self._run = run
        self.pending: deque[Call] = deque(maxlen=_MOST_PENDING)
        self._path, self._fd = metrics.history_file(output_dir), -1
        supervisor = link.current()
        self._supervisor, self._rungs = supervisor, RungWatcher(supervisor) if supervisor else None
        self._reached: list[Reached] = []
        self._unwritten = [Line(is_start=True)]
        self._latest: metrics.Values | None = None  # None until the history has been read
        self._has_news = self._has_told_its_start = False
        self._allowance = float(MAX_BURST)
        self._born = self._thinned_at = time.monotonic()
        self._published_at = -math.inf
        self._writing, self._closed = threading.Lock(), threading.Event()
        processes.start_thread(self._keep_writing, "dist-runtime-metrics")

    def close(self) -> None:
        self._closed.set()
        self.flush(in_full=True)
        with self._writing:
            if self._fd >= 0:
                with contextlib.suppress(OSError):
                    os.close(self._fd)
                self._fd = -1

    def _keep_writing(self) -> None:
        while not self._closed.wait(_APPEND_EVERY_S):
            self.flush(in_full=False)

    def flush(self, in_full: bool) -> None:
        with self._writing:
            self._collect()
            now = time.monotonic()
            # Often at first, when people look, and later seldom, for the file system's sake.
            is_due = in_full or now - self._published_at > min(10, 1 + (now - self._born) / 60)
            try:
                self._append()
                if self._has_news and (is_due or self._reached):
                    self._published_at = now
                    self._publish()
            except OSError as error:
                if self._closed.is_set():
                    log.warning("The last metrics could not be written: %s", error)

    def _collect(self) -> None:
        """Turn the pending calls into lines."""
        steps = progress.own.steps  # first, so that every call from before the first step is among these
        calls = self._thinned([self.pending.popleft() for _ in range(len(self.pending))])
        with contextlib.suppress(RuntimeError):  # a GPU has failed, which the training loop finds out too
            for step, values, at, is_counted, is_plain in calls:
                self._unwritten.append(Line(step, values if is_plain else _arrived(values), at, is_counted))
        if not self._has_told_its_start and steps is not None and steps.first is not None:
            self._has_told_its_start, self._latest = True, None
            self._unwritten.append(Line(resumed_at=steps.first - 1, has_restored=bool(self._run.members)))
        del self._unwritten[2:-_MOST_PENDING]

    def _thinned(self, calls: list[Call]) -> list[Call]:
        """As many calls as the rate allows, evenly spread. Each set of names keeps at least its last."""
        before, self._thinned_at = self._thinned_at, time.monotonic()
        self._allowance = min(MAX_BURST, self._allowance + MAX_RATE * (self._thinned_at - before))
        if len(calls) > max(1, self._allowance):
            warnings.warn(
                f"log_metrics is called more than {MAX_RATE} times a second, so after {MAX_BURST:,} calls "
                "the history is thinned out. Log every few steps."
            )
            by_names = defaultdict(list)
            for place, call in enumerate(calls):
                by_names[tuple(call[1])].append(place)
            share = max(1, int(self._allowance) // len(by_names))
            kept = (
                place for places in by_names.values() for place in places[:: -math.ceil(len(places) / share)]
            )
            calls = [calls[place] for place in sorted(kept)]
        self._allowance = max(0, self._allowance - len(calls))
        return calls

    def _append(self) -> None:
        if not self._unwritten:
            return
        if self._fd < 0:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        with open(self._fd, "ab", closefd=False) as file:
            file.write(metrics.encode(self._unwritten))
        lines, self._unwritten, self._has_news = self._unwritten, [], True
        if self._rungs is not None:
            if self._latest is None:
                self._latest, lines = {}, metrics.read_kept(self._path)
            self._latest |= metrics.latest_of(lines)
            self._reached += self._rungs.follow(lines)

    def _publish(self) -> None:
        os.fsync(self._fd)
        if self._supervisor is not None and self._latest is not None:
            files.write(self._supervisor.assignment.run_record.metrics_file, self._latest)
            while self._reached:  # only now, since the search may end this process at once
                self._supervisor.send(self._reached.pop(0))
        self._has_news = False


def _arrived(values: dict[str, Any]) -> metrics.Values:
    return {name: value.wait() if isinstance(value, OnItsWay) else value for name, value in values.items()}
