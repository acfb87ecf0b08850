"""What differs between `dist_slurm` and `dist_local`: the layout that is used, and how a batch starts."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from dist_runtime.errors import UsageError
from dist_runtime.protocol.node_messages import SUPERVISOR_MODULE
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Batch, Group, Layout, Policy, Slots, Submission, Sweep
from dist_runtime.scheduler import environment, script
from dist_runtime.scheduler.backends import AnyScheduler
from dist_runtime.scheduler.local import LocalScheduler
from dist_runtime.scheduler.slurm import SlurmScheduler, require_slurm, time_limit_warning
from dist_runtime.sweep.plan import layout, slots, validation
from dist_runtime.sweep.plan.settings import Settings
from dist_runtime.sweep.submit import sbatch_request
from dist_runtime.system import processes
from dist_runtime.system.words import count_of

_LEAST_COUNTING_S = 60  # it includes the import of torch


@dataclass(frozen=True)
class Shape:
    """What a group's keys come to. `summary` is the layout and the slots in words."""

    layout: Layout
    policy: Policy
    summary: str
    slots: Slots
    runs_per_job: int
    jobs: int | None = None  # for the whole group, if `runs_per_job` does not give it


@dataclass(frozen=True)
class Prepared:
    """A batch that has passed every check of ours. `rehearse` returns what the scheduler thinks of it."""

    batch: Batch
    script: str
    submit: Callable[[], Submission]
    rehearse: Callable[[], str]
    warning: Callable[[], str] = str


class Target(Protocol):
    """Where a sweep's batches go."""

    def settings(self, keys: dict[str, Any]) -> Settings: ...

    def shape(self, settings: Settings, group: Group) -> Shape: ...

    def prepare(self, settings: Settings, batch: Batch, at_once: int) -> Prepared: ...


def target_of(record: SweepRecord, sweep: Sweep, scheduler: AnyScheduler) -> Target:
    """The target for this scheduler."""
    if isinstance(scheduler, LocalScheduler):
        return LocalTarget(record, sweep, scheduler)
    return SlurmTarget(record, sweep, scheduler)


class SlurmTarget:
    """Submits a batch as a SLURM job or array."""

    def __init__(self, record: SweepRecord, sweep: Sweep, scheduler: SlurmScheduler) -> None:
        self._record, self._sweep, self._scheduler = record, sweep, scheduler

    def settings(self, keys: dict[str, Any]) -> Settings:
        return validation.parse_settings(keys, environment.outside_any_job())

    def shape(self, settings: Settings, group: Group) -> Shape:
        asked, its_slots = slots.on_a_cluster(settings, layout.plan_layout(settings))
        require_slurm()
        runs, runs_per_job = len(group.runs), max(settings.runs_per_job, its_slots.count)
        jobs = (
            slots.jobs_for(group.search.n_jobs, its_slots, runs) if group.search else -(-runs // runs_per_job)
        )
        summary = layout.describe(asked)
        if its_slots.count > 1 or group.search:
            summary += f"; {count_of(jobs, 'job')}, each with {slots.describe(asked, its_slots)}"
        if group.search:
            return Shape(asked, _policy(settings), summary, its_slots, -(-runs // jobs), jobs)
        return Shape(asked, _policy(settings), summary, its_slots, runs_per_job)

    def prepare(self, settings: Settings, batch: Batch, at_once: int) -> Prepared:
        python = self._sweep.executable
        place = sbatch_request.Place(
            self._record,
            self._sweep.cwd,
            python,
            batch.number,
            _is_script(python),
            environment.users_settings(),
        )
        array = (batch.jobs, at_once)
        asked = sbatch_request.make_request(
            settings, batch.layout, array, place, _arguments(self._record, batch), batch.slots
        )

        def rehearse() -> str:
            with tempfile.TemporaryDirectory() as folder, _naming_the_slots(batch.slots):
                return self._scheduler.rehearse(asked, Path(folder, "rehearsal.sh"))

        def submit() -> Submission:
            with _naming_the_slots(batch.slots):
                return self._scheduler.submit(asked, self._record.script_file(batch.number))

        return Prepared(
            replace(
                batch,
                sbatch_arguments=script.sbatch_arguments(asked),
                exclude=validation.excluded_hosts(settings),
                hidden_variables=asked.hidden_variables,
                has_time_min=bool(asked.directives.get("time-min")),
                names_clusters=bool(asked.directives.get("clusters")),
                logs=(str(asked.logs.base), asked.logs.pattern),
            ),
            script.render(asked),
            submit,
            rehearse,
            functools.partial(time_limit_warning, asked),
        )


class LocalTarget:
    """Fits a batch to this machine, and queues it in this process."""

    def __init__(self, record: SweepRecord, sweep: Sweep, scheduler: LocalScheduler) -> None:
        self._record, self._sweep, self._scheduler = record, sweep, scheduler

    def settings(self, keys: dict[str, Any]) -> Settings:
        return validation.parse_settings(keys)

    def shape(self, settings: Settings, group: Group) -> Shape:
        asked = layout.plan_layout(settings)
        gpus = (
            _count_gpus(max(_LEAST_COUNTING_S, settings.rendezvous_timeout_s))
            if asked.device == "cuda"
            else 0
        )
        fitted = layout.fit_to_machine(asked, gpus, must_use_gpus=settings.device == "cuda")
        summary = layout.describe(fitted)
        if fitted != asked:
            found = f", where torch finds {count_of(gpus, 'GPU') if gpus else 'no GPUs'}"
            summary += f"; fitted to this machine{found * (asked.device == 'cuda')}"
            summary += f", from {layout.describe(asked)}"
        # A cluster's interface means nothing here, and there is no time limit to fit the notice to.
        policy = replace(_policy(settings), network_interface=None, signal_delay_s=settings.signal_delay_s)
        cpus, runs = len(os.sched_getaffinity(0)), len(group.runs)
        if group.search:
            n_jobs = min(group.search.n_jobs, runs)
            its_slots = slots.for_a_search_here(settings, asked, fitted, gpus=gpus, cpus=cpus, n_jobs=n_jobs)
        else:
            its_slots = slots.on_this_machine(settings, asked, fitted, gpus=gpus, cpus=cpus, runs=runs)
        if settings.runs_at_once == 1 and not group.search:
            return Shape(fitted, policy, summary, its_slots, settings.runs_per_job)
        return Shape(fitted, policy, f"{summary}; {slots.describe(fitted, its_slots)}", its_slots, runs)

    def prepare(self, settings: Settings, batch: Batch, at_once: int) -> Prepared:
        if batch.slots.count > 1 or batch.search:  # the terminal is for the table
            logs = sbatch_request.log_folder(
                settings.submitit_folder, self._record.sweep_dir, Path(self._sweep.cwd)
            )
            batch = replace(batch, logs=(str(logs.base), logs.pattern))
        command = [self._sweep.executable, *_arguments(self._record, batch)]
        submit = functools.partial(self._scheduler.submit, batch, command, settings.submitit_folder)
        return Prepared(batch, "", submit, rehearse=str)


def _policy(settings: Settings) -> Policy:
    return Policy(
        master_ports=validation.master_ports(settings),
        network_interface=settings.network_interface,
        rendezvous_timeout_s=settings.rendezvous_timeout_s,
        preload=validation.preloaded(settings),
        signal_delay_s=sbatch_request.notice_s(settings),
        max_num_timeout=settings.max_num_timeout,
        max_restarts=settings.max_restarts,
        hang_timeout_s=settings.hang_timeout_s,
        binds_cpus=not validation.has_own_binding(settings, os.environ),
    )


def _is_script(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(2) == b"#!"
    return False


def _arguments(record: SweepRecord, batch: Batch) -> list[str]:
    entry = processes.entry_arguments(SUPERVISOR_MODULE)
    return ["-u", *entry, str(record.sweep_dir), str(batch.number)]


@functools.cache
def _count_gpus(timeout_s: int) -> int:
    """Count the GPUs in another process, so that the launcher holds no CUDA context while the ranks run."""
    question = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    try:
        answer = subprocess.run(
            [sys.executable, "-c", question], stdout=subprocess.PIPE, text=True, timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        raise UsageError(
            f"torch did not count this machine's GPUs within {timeout_s} s. Check the driver with "
            "nvidia-smi. If the machine is merely slow, raise hydra.launcher.rendezvous_timeout_s."
        ) from None
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 else 0


@contextlib.contextmanager
def _naming_the_slots(its_slots: Slots) -> Iterator[None]:
    """Add to a refusal why the job asks for more than the keys say."""
    try:
        yield
    except UsageError as refusal:
        if its_slots.count == 1:
            raise
        why = f"The job asks for the resources of {its_slots.count} runs (hydra.launcher.runs_at_once)."
        raise UsageError(f"{refusal}\n{why}") from None
