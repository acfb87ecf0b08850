"""`stage()`: one copy of a data set per node and job.

The ranks of a node take turns at a lock on its disk, and the first makes the copy. There is no collective
that could time out, and if that rank dies the next one starts over.
"""

import atexit
import fcntl
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from dist_runtime.rank import copying, link, pulse
from dist_runtime.system import tenancy

# The first of these that is set is the same for all ranks of a job on this node.
_JOB_VARIABLES = ("SUBMITIT_LOCAL_JOB_ID", "SLURM_JOB_ID", "MASTER_PORT")

_holds = tenancy.Holds()


def stage(path: str | os.PathLike[str], *, directory: str | os.PathLike[str] | None = None) -> Path:
    """Copy a file or folder to this node's own disk, unless this job has done so, and return the copy.

    Any rank may call it at any time. The copy has the same name, and is removed when the job ends.

    Args:
        directory: A folder on that disk. By default `SLURM_TMPDIR`, or else `TMPDIR`.

    Raises:
        OSError: The source cannot be read, or the disk has no room for it.
    """
    source = Path(os.path.abspath(os.path.expanduser(path)))
    if not source.exists():
        raise FileNotFoundError(f"There is no {source} to stage. Give a file or folder that the nodes share.")
    with pulse.own.busy():
        home = _job_folder(directory) / hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
        home.mkdir(exist_ok=True)
        with tenancy.locked(home, fcntl.LOCK_EX):
            if not (home / "whole").exists():
                _copy(source, home)
    return next((home / "whole").iterdir())


def _copy(source: Path, home: Path) -> None:
    draft = home / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        copying.copy(source, draft / source.name, disk=home.parents[1])
        draft.rename(home / "whole")
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _job_folder(directory: str | os.PathLike[str] | None) -> Path:
    chosen = directory or os.environ.get("SLURM_TMPDIR") or os.environ.get("TMPDIR") or tempfile.gettempdir()
    base = Path(os.path.abspath(os.path.expanduser(chosen)))
    folder = tenancy.folder_for(base, next(filter(None, map(os.getenv, _JOB_VARIABLES)), str(os.getpid())))
    if supervisor := link.current():
        supervisor.register.add(folder)  # before it exists, so that no kill can leave it behind
    else:
        atexit.unregister(_holds.release)
        atexit.register(_holds.release)
    try:
        base.mkdir(parents=True, exist_ok=True)
        tenancy.remove_unheld(base)
        _holds.take(folder)
    except OSError as error:
        raise type(error)(
            f"Nothing can be staged in {base}: {error}. Pass stage() a directory on the node's own disk."
        ) from None
    return folder
