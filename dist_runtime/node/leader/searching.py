"""A job's part in a search: drawing each trial that it claims, stopping bad ones, and noting the best."""

import contextlib
import itertools
import logging
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence

from dist_runtime.errors import ObjectiveError
from dist_runtime.node.context import JobContext
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.record import metrics
from dist_runtime.record.plan import Run
from dist_runtime.record.search import Point, Search
from dist_runtime.record.status import RunStatus
from dist_runtime.search import space, tpe
from dist_runtime.search.trials import Trials
from dist_runtime.system import files, processes

log = logging.getLogger(__name__)

_LEAST_FAILURES = 4  # before a search gives up
_LONGEST_DRAW_S = 120
_NO_SAMPLER = (
    "Optuna's sampler did not answer, so this trial's point is a random one. The job's log says why. "
    "The nodes' Python needs hydra-dist-launcher[search]."
)


class Searcher:
    """Every method may block on the file system, and `give_point` on the sampler."""

    def __init__(self, context: JobContext, search: Search, runs: Sequence[Run]) -> None:
        self._context, self._search, self._record = context, search, context.sweep_record
        self._runs, self._enough = runs, min(len(runs), max(_LEAST_FAILURES, search.n_jobs))
        self._trials, self._reading = Trials(self._record, search), threading.Lock()
        self._sampler: subprocess.Popen[bytes] | None = None

    def warm_up(self) -> None:
        """Have Optuna imported while the first trials start."""
        if self._search.sampler == "tpe" and self._sampler is None:
            arguments = [
                *processes.entry_arguments(tpe.__name__),
                str(self._record.sweep_dir),
                str(self._context.batch.number),
            ]
            with processes.signal_mask(signal.SIG_BLOCK, processes.NOTICES):
                self._sampler = subprocess.Popen(
                    [sys.executable, *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                    env={**os.environ, "OMP_NUM_THREADS": "1"},
                )

    def give_point(self, writer: StatusWriter) -> None:
        """Add a trial's point to its run. It is drawn once, and on record before the trial starts."""
        path = writer.record.point_file
        if (point := files.read_if_present(path, Point)) is None:
            with self._reading:
                needs_optuna = tpe.needs_optuna(self._search, self._trials.read())
            # Twice, since the sampler goes with a fork server that has to be killed.
            point = (self._ask(writer.run.index) or self._ask(writer.run.index)) if needs_optuna else None
            if point is None and needs_optuna:
                writer.warn(_NO_SAMPLER)
            files.write(path, point := point or space.by_number(self._search, writer.run.index))
        writer.run = space.with_point(writer.run, point)

    def note_end(self, status: RunStatus) -> str:
        """Take in a trial's end. Returns why the search should stop, if it should."""
        with self._reading, contextlib.suppress(OSError):
            if status.state == "completed":
                self._trials.write_results()
            elif status.state == "failed":
                return self._why_hopeless(status)
        return ""

    def _why_hopeless(self, failed: RunStatus) -> str:
        trials = self._trials.read()
        if any(trial.state == "completed" for trial in trials):
            return ""
        failure = failed.attempts[-1].failure
        cause = failure.headline if failure else failed.reason
        if failure and failure.exception and failure.exception.name == ObjectiveError.__name__:
            logged = (metrics.read_latest(self._record.run(trial.index).metrics_file) for trial in trials)
            if not any(self._search.metric in latest for latest in logged):
                return f"the search has stopped. {failure.exception.message}"
        if self._have_first_failed():
            return f"the search has stopped, since its first {self._enough} trials failed: {cause}"
        return ""

    def _have_first_failed(self) -> bool:
        """Cancelled trials do not count, nor does a failure from before `resume`."""
        plan = self._context.batch.plan
        records = (self._record.run(run.index) for run in self._runs)
        first = itertools.islice((each for each in records if not each.is_cancelled(plan)), self._enough)
        with contextlib.suppress(files.DamagedRecord):
            ends = [record.read_status() for record in first]
            return (
                sum(end is not None and (end.plan, end.state) == (plan, "failed") for end in ends)
                == self._enough
            )
        return False

    def _ask(self, index: int) -> Point | None:
        self.warm_up()
        if (sampler := self._sampler) is not None and sampler.stdin and sampler.stdout:
            with contextlib.suppress(OSError, ValueError):
                sampler.stdin.write(b"%d\n" % index)
                if select.select([sampler.stdout], [], [], _LONGEST_DRAW_S)[0]:
                    return files.decode(sampler.stdout.readline(), Point)
            with sampler:
                sampler.kill()
        self._sampler = None
        return None
