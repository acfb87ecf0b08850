"""`dist-sweep logs`: what one rank of a run has written, over all of its attempts."""

import sys
from pathlib import Path

from dist_runtime.cli.selection import Opened
from dist_runtime.errors import UsageError
from dist_runtime.record import folder
from dist_runtime.scheduler.logs import LogFolder
from dist_runtime.sweep.status.run_state import RunState


def most_telling(views: list[RunState]) -> RunState:
    """The run to show if none is named: the first that failed, or else one that is running."""
    if not views:
        raise UsageError("This sweep has no runs yet.")
    return min(views, key=lambda view: {"failed": 0, "running": 1}.get(view.state, 2))


def show(opened: Opened, view: RunState, rank: int, follow: bool) -> None:
    """Print a rank's logs, and with `follow` go on until its run ends."""
    sizes = [
        batch.layout.world_size
        for batch, _ in opened.sweep_state.contents.batches.values()
        if any(run.index == view.index for run in batch.runs)
    ]
    if sizes and rank >= max(sizes):
        raise UsageError(f"Run {view.index} has no rank {rank}. Its ranks are 0 to {max(sizes) - 1}.")
    copied: dict[Path, int] = {}
    while True:
        for path in _files(opened, view, rank):
            _copy_new(path, copied)
        if not (follow and view.is_live):
            break
        opened.sweep_state.scheduler.pause()
        views = opened.sweep_state.look(asking=opened.sweep_state.scheduler.is_due())
        view = next(each for each in views if each.index == view.index)
    if not copied:
        print(f"Rank {rank} of run {view.index} has no log. The run is {view.state}.", file=sys.stderr)


def _files(opened: Opened, view: RunState, rank: int) -> list[Path]:
    output_dir = opened.sweep_state.record.output_dir(opened.sweep, view.run, view.first_job_id)
    own = folder.rank_log(output_dir, rank)
    if rank != 0:
        return [own]
    has_own = own.exists()
    # While a run shares its job, rank 0 has a log of its own too. `resume` may have changed that.
    batches = [batch for batch, _ in opened.sweep_state.contents.batches.values()]
    alone = {
        batch.plan
        for batch in batches
        if not batch.shares_jobs and any(run.index == view.index for run in batch.runs)
    }
    if opened.sweep.is_local:  # its streams may have gone to the terminal
        hydras = sorted(output_dir.glob("*.log")) if alone or not has_own else []
        return [own, *hydras, folder.failure_log(output_dir)]
    if view.queue and not view.attempts:  # its job's logs are those of other runs
        return []
    jobs = [*((attempt.plan, attempt.job_id) for attempt in view.attempts), (view.plan, view.job_id)]
    shown = dict.fromkeys(job for plan, job in jobs if job and (plan in alone or not has_own))
    folders = [
        LogFolder(opened.sweep_state.record.locate(opened.sweep, Path(base)), below)
        for base, below in {batch.logs for batch in batches if batch.logs}
    ]
    return [
        *([own, folder.failure_log(output_dir)] if has_own else []),
        *(
            path
            for job in shown
            for logs in folders
            for path in (logs.batch_log(job), *logs.first_task_logs(job))
        ),
    ]


def _copy_new(path: Path, copied: dict[Path, int]) -> None:
    """Print what a file has gained.

    `copied` has how much of each file is shown, the latest file last.
    """
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return
    with file:
        file.seek(copied.get(path, 0))
        while data := file.read(2**20):
            if next(reversed(copied), None) != path:
                print(f"==> {path} <==", file=sys.stderr, flush=True)
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
            copied.pop(path, None)
            copied[path] = file.tell()
