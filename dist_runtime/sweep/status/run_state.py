"""Where one run stands."""

import math
from dataclasses import dataclass, field

from dist_runtime.record.metrics import Values
from dist_runtime.record.plan import Batch, Run, Submission
from dist_runtime.record.status import Attempt, EndedBy, RunStatus, State
from dist_runtime.sweep.status.queues import QueueJobs

NOT_SUBMITTED = "not submitted yet"


@dataclass(frozen=True)
class RunState:
    """Where one run stands, by its plan, its batch, its record and the queue."""

    run: Run
    plan: int
    state: State = "pending"
    reason: str = ""
    batch: Batch | None = None  # None until it is submitted
    submission: Submission | None = None
    job_id: str | None = None
    status: RunStatus | None = None
    metrics: Values = field(default_factory=dict)  # the latest of each
    is_damaged: bool = False
    is_unread: bool = False  # the disk has refused its record this time, so nothing follows for it
    is_cancel_asked: bool = False
    is_held: bool = False  # by an accident that a release may get past
    is_stuck: bool = False  # its job has run before, and only a new one will run again
    # If any job of a queue may do it. `job_id` is then the one that has it or might.
    queue: QueueJobs | None = None

    @property
    def index(self) -> int:
        return self.run.index

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def is_halted(self) -> bool:
        """Whether it is a trial that was not started, since its search has given up."""
        return self.queue is not None and bool(self.reason) and self.reason == self.queue.why_halted

    @property
    def is_unsubmitted(self) -> bool:
        return self.is_live and self.batch is None and self.job_id is None

    @property
    def attempts(self) -> list[Attempt]:
        return self.status.attempts if self.status else []

    @property
    def last(self) -> Attempt | None:
        """The latest attempt since the run was last submitted."""
        return self.attempts[-1] if self.attempts and self.attempts[-1].plan == self.plan else None

    def ending_of(self, attempt: Attempt) -> EndedBy | None:
        """How an attempt ended, also one that went down with its job and that nobody has closed."""
        if attempt.ended_by is not None or (self.state == "running" and attempt is self.last):
            return attempt.ended_by
        return "cancelled" if self.state == "cancelled" else attempt.presumed_end

    @property
    def result(self) -> object:
        return self.status.result if self.status and self.state == "completed" else None

    @property
    def stopped_early(self) -> bool:
        return self.state == "completed" and self.status is not None and self.status.stopped_early

    @property
    def not_finite(self) -> list[str]:
        """The metrics whose latest value is NaN or infinite."""
        return [name for name, value in self.metrics.items() if not math.isfinite(value)]

    @property
    def step(self) -> int | None:
        """The last step that it is known to have done."""
        return next((attempt.steps.last for attempt in reversed(self.attempts) if attempt.steps), None)

    @property
    def seconds_left(self) -> float | None:
        """How long its training will take at this attempt's pace, if it runs and its last step is known."""
        steps = self.last.steps if self.last and self.state == "running" else None
        if steps is None or steps.expected is None or steps.last is None or steps.first in (None, steps.last):
            return None
        return (
            max(0, steps.expected - steps.last)
            * (steps.last_at - steps.first_at)
            / (steps.last - (steps.first or 0))
        )

    @property
    def warnings(self) -> list[str]:
        return self.status.warnings if self.status else []

    @property
    def first_job_id(self) -> str:
        return self.status.first_job_id if self.status else self.job_id or "none"
