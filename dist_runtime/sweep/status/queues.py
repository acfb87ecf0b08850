"""The jobs that serve a shared queue. Any of them may do any of its runs."""

from collections.abc import Callable, Iterable

from dist_runtime.record.plan import Batch, Submission
from dist_runtime.record.queue import Life, QueueRecord

Jobs = dict[str, tuple[Batch, Submission]]  # by job id


class QueueJobs:
    """Reads which jobs a queue has had, their successors included."""

    def __init__(self, record: QueueRecord) -> None:
        self.record = record
        self.lives: dict[str, Life] = {}
        self.jobs: Jobs = {}
        self.alive: Jobs = {}
        self.last_to_end: str | None = None
        self.why_halted = ""
        self.is_being_submitted = False
        self.is_handed_back = False  # a job was lost to a limit of the site's, and none submitted since

    def read(self, batches: Iterable[tuple[Batch, Submission | None]]) -> None:
        """Bring it up to date, given all of the sweep's batches."""
        for name in self.record.lives():
            if (name not in self.lives or self.lives[name].ended is None) and (
                life := self.record.life(name).read()
            ):
                self.lives[name] = life
        place = self.record.plan, self.record.group
        ours = {batch.number: (batch, sent) for batch, sent in batches if (batch.plan, batch.queue) == place}
        answered = {number: (batch, sent) for number, (batch, sent) in ours.items() if sent is not None}
        self.jobs = {
            batch.job_id(sent, position): (batch, sent)
            for batch, sent in answered.values()
            for position in range(batch.jobs)
        }
        for life in self.lives.values():
            if life.batch in answered:
                self.jobs |= dict.fromkeys(filter(None, [life.job_id, life.successor]), answered[life.batch])
        self.why_halted = self.record.why_halted()
        self.is_being_submitted = len(answered) < len(ours)
        self.is_handed_back = self.record.handed_back_by() >= max(ours, default=0)

    def sort_out(self, may_be_alive: Callable[[str], bool], ended_at: Callable[[str], float]) -> None:
        """Tell the jobs that may still do a run from those that are over."""
        self.alive = {job_id: job for job_id, job in self.jobs.items() if may_be_alive(job_id)}
        # One that a peer has cancelled for lack of work never started, and says nothing of the runs.
        started = {life.job_id for life in self.lives.values()} & self.jobs.keys()
        self.last_to_end = max(sorted(started or self.jobs), key=ended_at, default=None)
