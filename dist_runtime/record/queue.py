"""A queue with no server: jobs share a group's runs by claiming them with exclusive links.

A run is held by one life of one job. Once that life is known to be over, another may claim the run after it.
Runs are claimed in their order, so those that have never been claimed are always the last ones.
"""

import bisect
import contextlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from dist_runtime.record.folder import JobRecord, SweepRecord
from dist_runtime.record.plan import Run
from dist_runtime.system import files

_HOLDS, _HANDED_BACK, _HALTED = "holds-", "handed-back-", "halted"


class Life(Struct, frozen=True):
    """One start of a job that takes its runs from a queue."""

    job_id: str
    batch: int
    slots: int
    started: float
    cluster: str | None = None
    ended: float | None = None  # from then on it writes nothing more
    successor: str | None = None
    only_fails: bool = False  # so no other job leaves its runs to this one
    restarts: int = 0  # of its job, before it
    has_failed_runs: bool = False  # noted as it ends, for the job's exit status


class LifeRecord(JobRecord):
    """One life's folder."""

    def read(self) -> Life | None:
        with contextlib.suppress(files.DamagedRecord):
            return files.read_if_present(self.path / "life.json", Life)
        return None

    def write(self, life: Life) -> None:
        files.write(self.path / "life.json", life)

    def held(self) -> list[int]:
        """The unfinished runs that it has claimed, or was about to."""
        return sorted(_numbers(self.path, _HOLDS))

    def hold(self, index: int) -> None:
        self._mark(f"{_HOLDS}{index}")

    def drop(self, index: int) -> None:
        with contextlib.suppress(OSError):  # a mark too many only costs a second look
            (self.path / f"{_HOLDS}{index}").unlink()


@dataclass(frozen=True)
class QueueRecord:
    """The lives of the jobs that share one group of a plan."""

    sweep_record: SweepRecord
    plan: int
    group: int

    @property
    def path(self) -> Path:
        return self.sweep_record.queues_dir / f"{self.plan}-{self.group}"

    def life(self, name: str) -> LifeRecord:
        return LifeRecord(self.path / name)

    def lives(self) -> list[str]:
        return [
            name for name in files.names_in(self.path) if not name.startswith((_HANDED_BACK, _HALTED, "."))
        ]

    def halt(self, reason: str) -> None:
        """Have no job start any further run."""
        files.write(self.path / _HALTED, reason)

    def why_halted(self) -> str:
        with contextlib.suppress(files.DamagedRecord):
            return files.read_if_present(self.path / _HALTED, str) or ""
        return "its queue has been halted"

    def hand_back(self) -> None:
        """Note that a job was lost to a limit of the site's, so that another is submitted."""
        batch = max(self.sweep_record.numbers("batches"), default=0)
        files.write_bytes(self.path / f"{_HANDED_BACK}{batch}", b"")

    def handed_back_by(self) -> int:
        """The sweep's newest batch at the last `hand_back`, or -1."""
        return max(_numbers(self.path, _HANDED_BACK), default=-1)


class Claimer:
    """Claims a queue's runs for one life. After an OSError, any call may be made again."""

    def __init__(self, queue: QueueRecord, runs: Sequence[Run], life: str) -> None:
        self._queue, self._runs, self._life = queue, runs, life
        self._by_index = {run.index: run for run in runs}
        self._own = queue.life(life)
        self._next = 0  # every run before this place has been claimed
        self._over: set[str] = set()
        self._left: deque[tuple[int, LifeRecord]] = deque()
        self._claimed: set[int] = set()

    def held(self) -> list[Run]:
        """The runs that an earlier process of this life has claimed."""
        indices = [index for index in self._own.held() if self._win(index)]
        self._claimed.update(indices)
        return [self._by_index[index] for index in indices]

    def others(self) -> dict[str, Life]:
        """The other lives that are not yet known to be over."""
        names = set(self._queue.lives()) - self._over - {self._life}
        return {name: life for name in names if (life := self._queue.life(name).read())}

    def succeed(self, lives: Iterable[str]) -> None:
        """Take these lives to be over, so that the runs which they have left come next."""
        for name in sorted(lives):
            record = self._queue.life(name)
            if not record.is_closed(name):  # should it be alive on a node that is cut off, this stops it
                record.claim_closing(name)
            self._left += [(index, record) for index in record.held()]
            self._over.add(name)

    def has_more(self, *, takes_new: bool = True) -> bool:
        """Whether a run is known to be free."""
        return bool(self._left) or (takes_new and not self._is_claimed(len(self._runs) - 1))

    def claim(self, *, takes_new: bool = True) -> Run | None:
        """The next run that is free. It may have been finished or cancelled, which its status tells.

        Without `takes_new`, only one that another life has left.
        """
        while self._left:
            index, left_by = self._left[0]
            is_won = self._try(index)
            self._left.popleft()
            left_by.drop(index)
            if is_won:
                return self._by_index[index]
        if not takes_new:
            return None
        if not self._next:  # or it would win each finished run from a life that is over
            self._skip_claimed()
        while self._next < len(self._runs):
            run = self._runs[self._next]
            is_won = self._try(run.index)
            self._next += 1
            if is_won:
                return run
            self._skip_claimed()
        return None

    def drop(self, run: Run) -> None:
        """Forget a run whose end is on record."""
        self._own.drop(run.index)

    def _skip_claimed(self) -> None:
        places = range(len(self._runs))
        self._next = bisect.bisect(places, False, self._next, key=lambda at: not self._is_claimed(at))

    def _try(self, index: int) -> bool:
        if index in self._claimed:
            return False
        self._own.hold(index)  # first, so that no death can leave a claim that nobody finds
        if self._win(index):
            self._claimed.add(index)
            return True
        self._own.drop(index)
        return False

    def _win(self, index: int) -> bool:
        """Follow the run's chain of holders, and add this life if the last one is over."""
        record, plan = self._queue.sweep_record.run(index), self._queue.plan
        holder: str | None = record.claim(plan, self._life)
        while holder is not None and holder != self._life:
            is_free = holder in self._over
            holder = record.claim(plan, self._life, after=holder) if is_free else record.owner(plan, holder)
        return holder is not None

    def _is_claimed(self, place: int) -> bool:
        return self._queue.sweep_record.run(self._runs[place].index).owner(self._queue.plan) is not None


def _numbers(folder: Path, prefix: str) -> list[int]:
    return [int(name.removeprefix(prefix)) for name in files.names_in(folder) if name.startswith(prefix)]
