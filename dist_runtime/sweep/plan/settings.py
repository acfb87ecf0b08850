"""The keys under `hydra.launcher`. docs/launcher.md explains each."""

from dataclasses import dataclass, field
from typing import Any

from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf


@dataclass
class Settings(SlurmQueueConf):
    """The stock launcher's keys and ours, once `validation` has read them."""

    # Layout
    ranks_per_node: int | None = None
    gpus_per_rank: int | None = None
    device: str = "auto"

    # Start-up
    master_port: Any = None
    network_interface: str | None = None
    rendezvous_timeout_s: int = 300
    preload: Any = True

    # Recovery
    max_restarts: int | None = None
    hang_timeout_s: float | None = None

    # Sweeps
    wait: bool = True
    dry_run: bool = False
    check_resume: int | None = None
    snapshot: bool = True
    extend: bool = False
    runs_per_job: int = 1
    runs_at_once: Any = 1
    runs_per_gpu: int = 1

    # Stock keys that take more here
    max_num_timeout: int | None = None  # type: ignore[assignment]
    exclude: Any = None

    # SLURM options that the released stock launcher lacks
    nodelist: Any = None
    mem: str | None = None
    mail_user: str | None = None
    mail_type: str | None = None
    dependency: str | None = None
    exclusive: Any = None
    srun_args: list[str] | None = None
    use_srun: bool = True
    python: str | None = None
    teardown: list[str] | None = None


@dataclass
class Keys(Settings):
    """The keys as users may write them. Two defaults give way to sbatch's variables, as a null does."""

    timeout_min: Any = "${oc.decode:${oc.env:SBATCH_TIMELIMIT,60}}"
    name: str = "${oc.env:SBATCH_JOB_NAME,${hydra.job.name}}"
    gpus_per_node: Any = None
    gpus_per_task: Any = None
    additional_parameters: dict[str, Any] | None = field(default_factory=dict)  # type: ignore[assignment]
