"""A new sweep never inherits an older one's checkpoints or results."""

import os
from collections.abc import Iterator
from pathlib import Path

from dist_runtime.errors import UsageError
from dist_runtime.record import folder
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import JOB_ID_MARK, Group, Plan, Run, Sweep
from dist_runtime.sweep.plan import slots
from dist_runtime.system import files
from dist_runtime.system.files import DamagedRecord

_CURE = "Set hydra.sweep.dir to a new folder (the default has ${now:...} in it), or move the old one away."
_LONGEST_NAME = 255
_OURS = {folder.RECORD_NAME, ".submitit", ".hydra", "multirun.yaml"}


def replaceable_sweep(record: SweepRecord) -> str | None:
    """The id of an older sweep in the folder that left nothing, if there is one. Any other is refused.

    Call this before the sweeper overwrites the older sweep's multirun.yaml.
    """
    if not record.path.exists():
        return None
    if not _left_nothing(record):
        raise _in_use(record)
    return record.read_sweep().id


def claim_folder(record: SweepRecord, older_id: str | None) -> None:
    """Take the folder for one sweep, setting aside the record of an older one that left nothing."""
    try:
        if older_id is not None:
            # The name is taken if another sweep was quicker, and then this fails.
            record.path.rename(record.path.with_name(f"{folder.RECORD_NAME}-{older_id}"))
        record.create()
    except OSError as error:
        if record.path.exists():
            raise _in_use(record) from None
        raise UsageError(f"{record.sweep_dir} cannot be written ({error.strerror}). {_CURE}") from None


def check_run_folders(sweep: Sweep, groups: list[Group], taken: dict[Path, int]) -> dict[Path, int]:
    """Refuse runs whose folders are shared or in use. Returns `taken` with their folders added."""
    taken = dict(taken)
    for group, run in ((each, run) for each in groups for run in each.runs):
        has_own_job = not (slots.shares_jobs(group.keys) or group.search)
        path = folder.output_dir(sweep, run, f"{JOB_ID_MARK}{run.index if has_own_job else ''}")
        if taken.setdefault(path, run.index) != run.index:
            raise UsageError(
                f"Runs {taken[path]} and {run.index} would share the folder {path}. "
                "Put ${hydra.job.num} into hydra.sweep.subdir."
            )
        if found := next(_outputs(path), None):
            raise UsageError(f"The folder of run {run.index} is already in use: it holds {found}. {_CURE}")
    return taken


def why_not_makeable(path: Path) -> str:
    """What would keep this folder from being made, as far as this machine can tell."""
    if any(len(os.fsencode(part)) > _LONGEST_NAME for part in path.parts):
        return f"a name in it is longer than {_LONGEST_NAME} bytes. Shorten hydra.sweep.subdir"
    existing = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not existing.is_dir():
        return f"{existing} is not a folder"
    return "" if os.access(existing, os.W_OK | os.X_OK) else f"{existing} cannot be written"


def _in_use(record: SweepRecord) -> UsageError:
    return UsageError(
        f"The sweep folder {record.sweep_dir} is already in use by another sweep. {_CURE} To add runs to it, "
        "set hydra.launcher.extend=true."
    )


def _left_nothing(record: SweepRecord) -> bool:
    """Whether every run completed, returned None and wrote only logs.

    Hydra's own suite reuses such a folder.
    """
    try:
        sweep = record.read_sweep()
        plans = [files.read(record.plan_file(number), Plan) for number in record.numbers("plans")]
        runs = [run for plan in plans for group in plan.groups for run in group.runs]
        is_bare = not any(_outputs(record.sweep_dir))
        return bool(runs) and is_bare and all(_run_left_nothing(record, sweep, run) for run in runs)
    except (OSError, DamagedRecord):
        return False


def _run_left_nothing(record: SweepRecord, sweep: Sweep, run: Run) -> bool:
    status = record.run(run.index).read_status()
    return (
        status is not None
        and status.state == "completed"
        and status.result is None
        and not any(_outputs(folder.output_dir(sweep, run, status.first_job_id)))
    )


def _outputs(run_dir: Path) -> Iterator[Path]:
    """The files in a folder, besides logs and Hydra's copy of the config."""
    for parent, subfolders, names in os.walk(run_dir):
        subfolders[:] = [name for name in subfolders if name.partition("-")[0] not in _OURS]
        yield from (Path(parent, name) for name in names if name not in _OURS and not name.endswith(".log"))
