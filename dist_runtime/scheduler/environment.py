"""The environment that a new job starts from."""

import os
import re
from collections.abc import Mapping

from dist_runtime.protocol.placement import RANK_VARIABLES

# What describes the job or rank that we may be running in. Inherited, it would give the new job wrong
# resources, wrong ranks, or its parent's id to requeue.
JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "TORCHELASTIC_", "PMI_", "PMIX_")
# What tells SLURM's commands where the cluster is and who we are.
SITE_NAMES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}
# Inside a job these would send a command to other clusters than its own.
CLUSTER_NAMES = ("SLURM_CLUSTERS", "SBATCH_CLUSTERS")
WORK_DIR_VARIABLE = "DIST_RUNTIME_WORK_DIR"  # set by the batch script if `setup` has changed the folder

_OF_A_RANK = {*RANK_VARIABLES, "DIST_RUNTIME_FROZEN", WORK_DIR_VARIABLE}
_SECRET = re.compile("JWT|TOKEN|SECRET|PASSWORD")


def outside_any_job() -> dict[str, str]:
    """Our environment, without the variables of a job or rank that we may be running in."""
    in_a_job = "SLURM_JOB_ID" in os.environ
    return {
        name: value
        for name, value in os.environ.items()
        if name in SITE_NAMES or not (name in _OF_A_RANK or (in_a_job and name.startswith(JOB_PREFIXES)))
    }


def users_settings() -> dict[str, str]:
    """The user's own variables for SLURM. A successor does not inherit them, as they look like a job's."""
    return {
        name: value
        for name, value in outside_any_job().items()
        if re.fullmatch(r"(SLURM|SRUN|SBATCH)_\w+", name, re.ASCII)
        and not (name in SITE_NAMES or _SECRET.search(name))
    }


def adopt_settings(settings: Mapping[str, str]) -> None:
    """Put what `users_settings` gave in another shell in place of this one's."""
    for name in users_settings().keys() - settings.keys():
        del os.environ[name]
    os.environ.update(settings)
