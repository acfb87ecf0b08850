"""Keeping jobs off bad nodes, as far as they can do without them."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from dist_runtime.record.plan import Batch
from dist_runtime.scheduler.commands import SlurmError, rows_in
from dist_runtime.system.hostlist import expand_hosts, inline_file

Run = Callable[..., str]  # runs one of SLURM's commands

_MOST_TRIALS = 8


def with_users_own(own: str | None, nodes: list[str]) -> str:
    """The nodes to exclude. SLURM replaces the list, so this repeats the user's, which may be a file."""
    return ",".join(filter(None, [inline_file(own or ""), *nodes]))


def avoidable(nodes: list[str], fits: Callable[[list[str]], bool]) -> list[str]:
    """Those of the nodes that a job can do without, the first ones if not all."""
    if fits(nodes):
        return nodes
    chosen: list[str] = []
    for node in nodes[:_MOST_TRIALS] if len(nodes) > 1 else []:
        chosen += [node] * fits([*chosen, node])
    return chosen


def is_accepted(run: Run, batch: Batch, script: Path, avoided: list[str]) -> bool:
    """Whether `sbatch --test-only` takes one job of the batch that keeps off these nodes."""
    arguments = [*batch.sbatch_arguments, "--dependency=", *["--array=0"] * (batch.jobs > 1)]
    arguments += [f"--exclude={with_users_own(batch.exclude, avoided)}"] * bool(avoided)
    try:
        run("sbatch", "--test-only", *arguments, os.fspath(script))
    except SlurmError:
        return False
    return True


def has_enough_alike(run: Run, job_id: str, held: list[str], excluded: str) -> bool:
    """Whether a running job's partition has enough other nodes of the kinds that the job holds now."""
    with contextlib.suppress(SlurmError, ValueError):
        ((partition, required),) = rows_in(
            run("squeue", "--noheader", f"--jobs={job_id}", "--format=%P|%n"), 2
        )
        listed = run("sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N|%c %m %G %f")
        kinds, gone = {row[0]: row[1] for row in rows_in(listed, 2)}, set(expand_hosts(excluded))
        wanted = {kinds.get(node) for node in held}
        alike = {node for node, kind in kinds.items() if kind in wanted} - gone
        return len(alike) >= len(held) and gone.isdisjoint(expand_hosts(required) if required else ())
    return False


def update_pending(
    run: Run, batches: Mapping[Path, Batch], choose: Callable[[Batch, Path], list[str]]
) -> None:
    """Keep the pending jobs that were made of these scripts off the nodes that `choose` gives for each."""
    ours = [f"--user={os.getuid()}", "--states=PENDING", "--array"]
    rows = rows_in(run("squeue", "--noheader", *ours, "--format=%F|%i|%x|%o"), 4)
    pending = [
        (array, job_id, own, Path(script)) for array, job_id, own, script in rows if Path(script) in batches
    ]
    chosen = {script: choose(batches[script], script) for script in {row[-1] for row in pending}}
    for_arrays, for_jobs = {}, {}
    for array, job_id, own, script in (row for row in pending if chosen[row[-1]]):
        nodes = for_arrays[array] = with_users_own(batches[script].exclude, chosen[script])
        if own and not set(expand_hosts(own)) <= set(expand_hosts(nodes)):  # its run has found more
            for_jobs[job_id] = f"{own},{nodes}"
    for job_id, nodes in (*for_arrays.items(), *for_jobs.items()):
        with contextlib.suppress(SlurmError):  # of an array, it changes those that it can
            run("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={nodes}")
