"""What squeue's answer says is happening to our own job. A signal never tells its cause."""

import re

from dist_runtime.scheduler.interface import JobView

# Not TimeLeft: it ignores the end that a preemption's GraceTime sets.
FIELDS = "State:|,Reason:|,RestartCnt:|,PreemptTime:|,EndTime:|"

_ROW = re.compile(r"^ *([A-Z_]+) *\|([^|\n]*)\| *(\d+) *\|([^|\n]*)\|([^|\n]*)", re.MULTILINE)
_ALIVE = {"RUNNING", "SIGNALING", "CONFIGURING", "RESIZING", "SUSPENDED", "STOPPED"}


def parse_view(answer: str, restarts_at_start: int) -> JobView:
    """Read the one row in an answer, whatever a site's wrapper prints around it. Raises ValueError."""
    rows = _ROW.findall(answer)
    if len(rows) != 1:
        raise ValueError(f"squeue answered {answer[:500]!r}")
    state, reason, restarts, preempt_time, end_time = map(str.strip, rows[0])
    end = int(end_time) if end_time.isdecimal() else None
    preempted = int(preempt_time) if preempt_time.isdecimal() else None
    # A job that is on its way out shows COMPLETING whatever the cause; only a requeue counts up.
    if int(restarts) > restarts_at_start or state == "PENDING":
        return JobView("requeued", "preemption" if preempted else None)
    if state in _ALIVE:
        return JobView("running", "preemption" if preempted else None, end)
    if reason == "TimeLimit" or state == "TIMEOUT":
        return JobView("ending", "timeout")
    # Preemption stamps both times as it ends a job. scancel during the GraceTime leaves the earlier stamp.
    if state == "PREEMPTED" or (preempted and preempted == end):
        return JobView("ending", "preemption")
    if reason == "NodeDown" or state == "NODE_FAIL":
        return JobView("ending", "node_failure")
    return JobView("ending", "cancelled" if state in ("COMPLETING", "CANCELLED") else None)
