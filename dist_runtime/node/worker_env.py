"""What a task's fork server and its ranks are started with."""

import os
from collections.abc import Mapping

from dist_runtime.node.context import JobContext
from dist_runtime.protocol.node_messages import Start
from dist_runtime.protocol.placement import Placement, torchrun_environment
from dist_runtime.protocol.rank_messages import COMMAND_VARIABLE, Assignment
from dist_runtime.record import folder
from dist_runtime.record.plan import Layout

# Untold, Accelerate and Transformers run on CPUs as if each rank were alone. Older releases then name the
# device "cpu:0", to which torch loads no checkpoint.
ACCELERATE_ON_CPUS = {"ACCELERATE_USE_CPU": "true", "ACCELERATE_TORCH_DEVICE": "cpu"}


def placements(layout: Layout, node_rank: int, local_id: int) -> list[Placement]:
    """The ranks of one task. They count per node, however SLURM numbered the tasks."""
    first = local_id * layout.ranks_per_task
    return [
        Placement(
            rank=node_rank * layout.ranks_per_node + local_rank,
            local_rank=local_rank,
            node_rank=node_rank,
            world_size=layout.world_size,
            local_world_size=layout.ranks_per_node,
            num_nodes=layout.nodes,
        )
        for local_rank in range(first, first + layout.ranks_per_task)
    ]


def fork_server_environment(context: JobContext, inherited: Mapping[str, str]) -> dict[str, str]:
    """The fork server's environment, which has what libraries read as they are imported."""
    layout, slots = context.batch.layout, context.batch.slots.count
    available = context.job.task.cpus // slots
    cpus = min(available, layout.cpus_per_task or available)
    env = {"OMP_NUM_THREADS": str(max(1, cpus // layout.ranks_per_task))}
    if interface := context.batch.policy.network_interface:
        env |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    env |= {
        **inherited,
        **(context.runs or context.batch.runs)[0].startup_env,
        COMMAND_VARIABLE: context.sweep.fingerprint,
    }
    if layout.ranks_per_task * slots > 1 or not os.path.exists(f"/proc/self/fd/{env.get('PMI_FD', 'none')}"):
        env.pop("PMI_FD", None)  # in a rank, that number would be some other file's
    return env


def pmi_fds(env: Mapping[str, str]) -> list[int]:
    """The descriptor on which MPI talks to srun, if the task has one for its only rank."""
    return [int(env["PMI_FD"])] if "PMI_FD" in env else []


def is_placed_by_openmp(env: Mapping[str, str]) -> bool:
    """Whether the user has told OpenMP where threads run, which binding the ranks would contradict."""
    return any(name in env for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"))


def assignments(
    context: JobContext, start: Start, inherited: Mapping[str, str], interface: str | None, scratch_dir: str
) -> list[Assignment]:
    """What each rank of this task is told for an attempt, its environment included."""
    task, layout, run = context.job.task, context.batch.layout, start.run
    recordings = folder.flight_recorder_prefix(
        folder.output_dir(context.sweep, run, start.first_job_id), start.attempt.number
    )
    defaults = {
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_FR_DUMP_TEMP_FILE": inherited.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", str(recordings)),
        # gloo would advertise whatever the host name resolves to. NCCL chooses better than we could.
        **({"GLOO_SOCKET_IFNAME": interface} if interface else {}),
        **(ACCELERATE_ON_CPUS if layout.device == "cpu" and layout.world_size > 1 else {}),
    }
    shared = {
        "TORCHELASTIC_RUN_ID": context.sweep.run_id(run),
        "TORCHELASTIC_RESTART_COUNT": str(start.attempt.number),
        "TORCHELASTIC_MAX_RESTARTS": "0",
        # Rank 0 serves the store, so an app that picks its own port or spawns its own workers is served too.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        **{name: value for name, value in defaults.items() if name not in inherited},
    }
    return [
        Assignment(
            sweep_dir=str(context.sweep_record.sweep_dir),
            sweep=context.sweep,
            code=context.batch.code,
            run=run,
            layout=layout,
            first_job_id=start.first_job_id,
            attempt=start.attempt.number,
            rank=place.rank,
            notice_s=context.batch.policy.signal_delay_s,
            scratch_dir=scratch_dir,
            has_own_log=place.rank != 0 or (context.batch.shares_jobs and not context.has_terminal),
            env=shared | torchrun_environment(place, start.master_address, start.master_port),
            search=context.batch.search,
            takes_snapshots=start.takes_snapshots and run.check is None,
            ranks_on_node=layout.ranks_per_node * context.batch.slots.count,
        )
        for place in placements(layout, task.node_rank, task.local_id)
    ]
