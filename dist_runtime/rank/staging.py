"""`stage()`: one copy of a data set per node and job.

The ranks of a node take turns at a lock on its disk, and the first makes the copy. There is no collective
that could time out, and if that rank dies the next one starts over.
"""

import atexit
import fcntl
import hashlib
import logging
import multiprocessing
import os
import shutil
import socket
import tempfile
from pathlib import Path

from dist_runtime.protocol import progress
from dist_runtime.rank import copying, link
from dist_runtime.system import leases

log = logging.getLogger(__name__)

_INHERITED = "DIST_RUNTIME_STAGE"  # for ranks that the first one starts later, as Lightning does
# The first of these that is set is the same for all ranks of a job on this node.
_JOB_VARIABLES = ("SUBMITIT_LOCAL_JOB_ID", "SLURM_JOB_ID", _INHERITED, "MASTER_PORT")

_holds = leases.Holds()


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
    with progress.own.busy():
        identity = hashlib.sha256(os.fsencode(source.resolve() / source.name)).hexdigest()[:16]
        home = _job_folder(directory) / identity
        home.mkdir(exist_ok=True)
        if not (home / "whole").exists():
            log.info("Staging %s on %s: one rank copies, and the others wait", source, socket.gethostname())
        with leases.locked(home, fcntl.LOCK_EX):
            if not (home / "whole").exists():
                _copy(source, home)
    return home / "whole" / source.name


def _copy(source: Path, home: Path) -> None:
    if multiprocessing.current_process().daemon:
        raise RuntimeError(
            f"{source} would be staged by a worker, whose copy would not outlast it. Call stage() before you "
            "make the loader or pool."
        )
    draft = home / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    leases.await_removals(home.parents[1])  # or their room would count as taken
    try:
        copying.copy(source, draft / source.name, disk=home.parents[1])
        draft.rename(home / "whole")
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _job_folder(directory: str | os.PathLike[str] | None) -> Path:
    chosen = directory or os.environ.get("SLURM_TMPDIR") or os.environ.get("TMPDIR") or tempfile.gettempdir()
    base = Path(os.path.abspath(os.path.expanduser(chosen)))
    job = next(filter(None, map(os.getenv, _JOB_VARIABLES)), None)
    job = job or os.environ.setdefault(_INHERITED, str(os.getpid()))
    folder = leases.folder_for(base, f"stage-{job}")
    if supervisor := link.current():
        supervisor.register.add(folder)  # before it exists, so that no kill can leave it behind
    else:
        atexit.unregister(_holds.release)
        atexit.register(_holds.release)
    try:
        base.mkdir(parents=True, exist_ok=True)
        leases.remove_unheld(base)
        _holds.take(folder)
    except OSError as error:
        raise type(error)(
            f"Nothing can be staged in {base}: {error}. Pass stage() a directory on the node's own disk."
        ) from None
    return folder
