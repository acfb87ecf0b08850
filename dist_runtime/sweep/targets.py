"""What differs between `dist_slurm` and `dist_local`: the layout that is used, and how a batch starts."""

import functools
import logging
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Batch, Run
from dist_runtime.scheduler import script
from dist_runtime.scheduler.interface import Scheduler
from dist_runtime.scheduler.local import LocalScheduler
from dist_runtime.scheduler.slurm import SlurmScheduler
from dist_runtime.sweep import checks, layout, request
from dist_runtime.sweep.planning import make_policy
from dist_runtime.sweep.settings import Settings
from dist_runtime.system import processes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """A batch that has passed every check of ours."""

    batch: Batch
    summary: str
    submit: Callable[[], list[str]]


class Target(Protocol):
    @property
    def scheduler(self) -> Scheduler: ...

    def prepare(self, record: SweepRecord, settings: Settings, runs: list[Run]) -> Prepared: ...

    def on_walking_away(self, job_ids: list[str]) -> None: ...


class SlurmTarget:
    @functools.cached_property
    def scheduler(self) -> SlurmScheduler:
        return SlurmScheduler()

    def prepare(self, record: SweepRecord, settings: Settings, runs: list[Run]) -> Prepared:
        shape = layout.plan_layout(settings)
        arguments = _supervisor_arguments(record, runs)
        asked = request.make_request(settings, shape, len(runs), record.sweep_dir, arguments)
        batch = Batch(
            shape,
            make_policy(settings),
            runs,
            script.sbatch_arguments(asked),
            checks.host_text(settings.exclude),
        )
        submit = functools.partial(self.scheduler.submit, asked, record.script_file(batch.number), len(runs))
        return Prepared(batch, layout.describe(shape), submit)

    def on_walking_away(self, job_ids: list[str]) -> None:
        arrays = sorted({job_id.partition("_")[0] for job_id in job_ids})
        log.warning("The jobs go on without this process. To end them: scancel %s", " ".join(arrays))


class LocalTarget:
    def __init__(self) -> None:
        self.scheduler = LocalScheduler()

    def prepare(self, record: SweepRecord, settings: Settings, runs: list[Run]) -> Prepared:
        asked = layout.plan_layout(settings)
        gpus = _count_gpus() if asked.device == "cuda" else 0
        shape = layout.fit_to_machine(asked, gpus, must_use_gpus=settings.device == "cuda")
        summary = layout.describe(shape)
        if shape != asked:
            found = f", where torch finds {gpus or 'no'} GPU{'s' * (gpus != 1)}" * (asked.device == "cuda")
            summary += f"; fitted to this machine{found}, from {layout.describe(asked)}"
        # A cluster's interface means nothing here, and there is no time limit to fit the notice to.
        policy = replace(
            make_policy(settings), network_interface=None, signal_delay_s=settings.signal_delay_s
        )
        batch = Batch(shape, policy, runs)
        arguments = _supervisor_arguments(record, runs)
        submit = functools.partial(self.scheduler.submit, batch, arguments, settings.submitit_folder)
        return Prepared(batch, summary, submit)

    def on_walking_away(self, job_ids: list[str]) -> None:
        """Nothing goes on without us."""


def _supervisor_arguments(record: SweepRecord, runs: list[Run]) -> list[str]:
    entry = processes.entry_arguments("dist_runtime.node.supervisor")
    return ["-u", *entry, str(record.sweep_dir), str(runs[0].index)]


@functools.cache
def _count_gpus() -> int:
    """Asked of another process, so that the launcher holds no CUDA context while the ranks run."""
    question = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    answer = subprocess.run([sys.executable, "-c", question], stdout=subprocess.PIPE, text=True)
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 else 0
