"""The record of a sweep of any size, written without running it."""

from dist_runtime.record import metrics
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import (
    FORMAT,
    Author,
    Batch,
    Code,
    Group,
    Layout,
    Pickled,
    Plan,
    Policy,
    Run,
    Submission,
    Sweep,
)
from dist_runtime.record.status import Attempt, RunStatus
from dist_runtime.system import files


def make_record(folder, runs, completed, points=0):
    """Its runs are the elements of array 7. Those that have completed have logged so many points."""
    record, name = SweepRecord(folder), str(folder)
    planned = [Run(index, [f"x={index}"], name, str(index), {}, []) for index in range(runs)]
    layout, policy = Layout(1, 1, 1, 0, "cpu", None), Policy(None, None, 300, [], 120, None, None, None)
    files.write(
        record.sweep_file,
        Sweep(FORMAT, "id", 0, name, False, "python", "", Pickled([]), [], name, "app", None, [], []),
    )
    files.write(record.plan_file(0), Plan(0, 0, Code([]), [Group({}, planned)]))
    files.write(
        record.batch_file(0), Batch(0, 0, Author("login", 0, 1, 0), Code([]), layout, policy, 1, planned)
    )
    files.write(record.submission_file(0), Submission("7"))
    lines = [
        metrics.Line(step, {"loss": 1 / (1 + step), "val/accuracy": step / points}, step)
        for step in range(points)
    ]
    history = metrics.encode(lines)
    for index in range(completed):
        if points:
            files.write_bytes(metrics.history_file(folder / str(index)), history)
            files.write(record.run(index).metrics_file, metrics.latest_of(lines[-1:]))
        job_id = f"7_{index}"
        attempt = Attempt(0, job_id, ["node01"], 1, 2, "completed")
        record.run(index).write_status(
            RunStatus(FORMAT, "completed", 0, job_id, job_id, [attempt], result=index)
        )
    return record
