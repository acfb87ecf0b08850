"""The batch script's shell functions, for what must work without our Python or outside its container."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.scheduler.environment import JOB_PREFIXES, SITE_NAMES, WORK_DIR_VARIABLE

ENV_MARK = "--env"  # among the supervisor's arguments; NAME=VALUE follow it

# What a supervisor, submitit and torch need of a task's environment. No secret, since `ps` shows them.
_OF_A_TASK = (
    "SLURM_{JOB_ID,ARRAY_JOB_ID,ARRAY_TASK_ID,RESTART_COUNT,CLUSTER_NAME,JOB_ACCOUNT,JOB_NUM_NODES,NTASKS}",
    "SLURM_{NODEID,LOCALID,PROCID,STEP_NODELIST,JOB_NODELIST,CPUS_PER_TASK,CPUS_ON_NODE} SLURMD_NODENAME",
    f"SUBMITIT_{{EXECUTOR,FOLDER}} {{CUDA,ROCR}}_VISIBLE_DEVICES {WORK_DIR_VARIABLE}",
)


@dataclass(frozen=True)
class Files:
    """Where in the record the batch script finds itself, and notes a node on which Python does not start."""

    script: Path
    failed_starts: Path  # a file for each job
    bad_nodes: Path  # a file for each node


def slurm_function(hidden: Iterable[str]) -> list[str]:
    """Defines `dist_slurm`, which runs one of SLURM's commands as `commands.run` does."""
    ours = " ".join(f"${{!{start}@}}" for start in (*JOB_PREFIXES, "SQUEUE_", "SINFO_"))
    return [
        "dist_slurm() (",
        "  trap '' TERM USR2",
        f"  for name in {ours}; do",
        f'    case $name in {"|".join(sorted(SITE_NAMES))}) ;; *) unset "$name" ;; esac',
        "  done",
        f"  unset {shlex.join(hidden)}",
        '  [ "$1" != squeue ] || export SLURM_TIME_FORMAT=%s',
        '  exec "$@"',
        ")",
    ]


def wrapper_lines(module: str) -> list[str]:
    """Sets `dist_wrapper`, a script that starts a Python which may be a wrapper or in a container.

    A wrapper that does not `exec` would die of a notice, so it ignores them, and they are sent past it to
    the processes that run `module`. The job's variables go as arguments, which `--cleanenv` leaves alone.
    """
    names = " \\\n    ".join(_OF_A_TASK)
    body = f"""
  pass() {{
    command -p pkill -"$1" -P "$2" -f {module}
    for child in $(command -p pgrep -P "$2"); do pass "$1" "$child"; done
  }}
  set -- "$@" {ENV_MARK}
  for name in {names}; do
    [ -z "${{!name+set}}" ] || set -- "$@" "$name=${{!name}}"
  done
  trap "" TERM USR2
  "$@" &
  task=$!
  for name in TERM USR2; do trap "kill -$name $task; pass $name $task" $name; done
  while kill -0 $task 2>/dev/null; do wait $task; done  # a trap ends `wait` early
  wait $task
"""
    return [f"dist_wrapper={shlex.quote(body)}"]


def move_off_function(files: Files, sbatch_arguments: list[str], is_array: bool) -> list[str]:
    """Defines `dist_move_off`, which requeues the job off a node on which Python does not start.

    The sweep's other jobs keep off it too. The same failure on a second node shows that no node is to blame.
    """
    arguments = [*sbatch_arguments, "--dependency=", *["--array=0"] * is_array]
    update = 'dist_slurm scontrol update JobId="${SLURM_ARRAY_JOB_ID:-$dist_job}" ExcNodeList="$nodes"'
    return [
        f'dist_fits() {{ dist_slurm sbatch --test-only {shlex.join(arguments)} "$@" \\',
        f"  {shlex.quote(str(files.script))} >/dev/null 2>&1; }}",
        "dist_move_off() (",
        "  trap '' TERM USR2  # our own requeue sends one",
        f"  failed={shlex.quote(str(files.failed_starts))}/$dist_job",
        f"  bad={shlex.quote(str(files.bad_nodes))} tries=0",
        """  until row=$(dist_slurm squeue -h -j "$dist_job" -o '%T|%x' | grep '|'); do""",
        "    ((++tries < 30)) && sleep 10 || exit",
        "  done",
        """  IFS='|' read -r state excluded <<<"$row\"""",
        '  [ "$state" = RUNNING ] || exit',
        '  echo "Python did not start on $SLURMD_NODENAME." >&2',
        '  if [ -s "$failed" ]; then',
        '    echo "Nor did it on $(<"$failed"). Check hydra.launcher.python and setup." >&2',
        '    rm -f "$bad/$(<"$failed")" "$failed"',
        "    exit",
        "  fi",
        '  mkdir -p "$bad" "${failed%/*}" && touch "$bad/$SLURMD_NODENAME" || exit',
        """  trap 'rm -f "$bad/$SLURMD_NODENAME" "$failed"' EXIT  # unless the job moves""",
        '  nodes=$(cd "$bad" && printf %s, ${excluded:+"$excluded"} *); nodes=${nodes%,}',
        '  dist_fits --exclude="$nodes" || nodes=${excluded:+$excluded,}$SLURMD_NODENAME',
        '  dist_fits --exclude="$nodes" || ! dist_fits || exit',
        '  echo "$SLURMD_NODENAME" >"$failed"',
        f"  {update} 2>/dev/null  # the others, before the node comes free",
        '  dist_slurm scontrol requeue Incomplete "$dist_job" || exit',
        "  trap - EXIT",
        '  dist_slurm scontrol update JobId="$dist_job" ExcNodeList="$nodes"',
        ")",
    ]
