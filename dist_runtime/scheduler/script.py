"""The batch script, as a pure function of a request.

submitit's own script cannot carry a newline or a `%` as text, hides srun's exit status behind
`teardown`, and dies of the SIGTERM that announces a preemption.
"""

import itertools
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.protocol.node_messages import SUPERVISOR_MODULE
from dist_runtime.scheduler import relay, shell
from dist_runtime.scheduler.environment import CLUSTER_NAMES, WORK_DIR_VARIABLE
from dist_runtime.scheduler.logs import LogFolder

Directives = dict[str, str | int | bool | None]  # None and False leave an option out

AFTERMATH = "aftermath"
AFTERMATH_OFFSET = 100  # added to its exit status, to tell that from one of a Python that does not start

# Once a task has exited, the others have this long to put the run on record before srun ends them.
_SRUN_WAIT_S = 30


@dataclass(frozen=True)
class Request:
    """All that goes into a batch script."""

    directives: Directives
    logs: LogFolder
    is_array: bool
    stderr_to_stdout: bool
    setup: list[str]
    teardown: list[str]
    srun_arguments: list[str] | None  # None starts the one task without srun
    users_srun_arguments: list[str]
    command: str  # shell text
    relay_prefix: Path | None  # where the command may lack SLURM's own, the relay's folder up to the job's id
    is_wrapped: bool  # the command may not be Python itself
    cwd: str
    variables: Mapping[str, str]  # to set again where a job lacks them
    hidden_variables: list[str]  # from sbatch
    files: shell.Files


def sbatch_arguments(request: Request) -> list[str]:
    """The options that cannot stand on a `#SBATCH` line."""
    return [option for option in _options(request) if not option.isprintable()]


def split_setup(setup: list[str]) -> tuple[list[str], list[str]]:
    """Its lines above the first command, where alone sbatch reads `#SBATCH`, and the others."""
    lines = [line for entry in setup for line in entry.split("\n")]
    header = list(itertools.takewhile(lambda line: re.fullmatch(r"\s*(#.*)?", line), lines))
    return header, lines[len(header) :]


def render(request: Request) -> str:
    """The batch script, as text."""
    header, commands = split_setup(request.setup)
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_quote_option(option)}" for option in _options(request) if option.isprintable()),
        *header,
        "",
        "trap : TERM USR2  # a shell that died of SLURM's warning would take the tasks with it",
        *(
            f'[ -n "${{{name}+set}}" ] || export {name}={shlex.quote(value)}'
            for name, value in sorted(request.variables.items())
        ),
        *commands,
        "set +e  # whatever the setup chose, a failed run must reach the teardown",
        "",
        f'[ . -ef {shlex.quote(request.cwd)} ] || export {WORK_DIR_VARIABLE}="$PWD"',
        'dist_job="${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"',
        f"dist_logs={_job_folder_in_shell(request.logs)}",
        'mkdir -p "$dist_logs"',
        f"unset {' '.join(CLUSTER_NAMES)}  # the job has its cluster",
        f"export SUBMITIT_EXECUTOR=slurm SUBMITIT_FOLDER={shlex.quote(request.logs.for_submitit)}",
        *shell.slurm_function(request.hidden_variables),
        *shell.move_off_function(request.files, sbatch_arguments(request), request.is_array),
        *(shell.wrapper_lines(SUPERVISOR_MODULE) if request.is_wrapped else []),
        *(relay.start_lines(request.relay_prefix) if request.relay_prefix else []),
        "",
        "dist_logged=$(stat -Lc %s /proc/$$/fd/2)",
        *(_start_directly(request) if request.srun_arguments is None else _start_with_srun(request)),
        "dist_status=$?",
        *_aftermath(request),
        *(relay.STOP_LINES if request.relay_prefix else []),
        "",
        *request.teardown,
        'exit "$dist_status"',
    ]
    return "\n".join(lines) + "\n"


def encode(request: Request) -> bytes:
    """The batch script, as the bytes of its file."""
    text = render(request)
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:  # an ASCII locale, and accents from a config file
        return text.encode(errors="surrogateescape")


def _options(request: Request) -> list[str]:
    # The job's own folder does not exist yet, and SLURM 22.05 does not make it.
    base = str(request.logs.base).replace("%", "%%")
    output = f"{base}/{'%A_%a' if request.is_array else '%j'}_batch.log"
    directives = {"output": output, "open-mode": "append", **request.directives}
    kept = [
        (key, value) for key, value in sorted(directives.items()) if value is not None and value is not False
    ]
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in kept]


def _quote_option(option: str) -> str:
    """Quoting as sbatch reads it, which is not as a shell does."""
    key, equals, value = option.partition("=")
    if not equals or re.fullmatch(r"[\w@%+=:,./\[\]-]+", value, re.ASCII):
        return option
    return key + '="' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _job_folder_in_shell(logs: LogFolder) -> str:
    variables = {
        "%j": '"$dist_job"',
        "%A": '"${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}"',
        "%a": '"${SLURM_ARRAY_TASK_ID:-0}"',
    }
    parts = filter(None, re.split("(%[jAa])", logs.pattern))
    return shlex.quote(f"{logs.base}/") + "".join(variables.get(part, shlex.quote(part)) for part in parts)


def _python(request: Request) -> str:
    return f'/bin/bash -c "$dist_wrapper" task {request.command}' if request.is_wrapped else request.command


def _aftermath(request: Request) -> list[str]:
    """Lines for when srun has failed. Its status says little: after any kill for memory it is 1."""
    command = f'{_python(request)} {AFTERMATH} "$dist_status" "$dist_said"'
    ours = " | ".join(str(AFTERMATH_OFFSET + status) for status in (0, 1, os.EX_TEMPFAIL))
    is_closed = "dist_closed"
    if request.users_srun_arguments:  # they may name the only container that has our Python
        step = shlex.join(["srun", *request.users_srun_arguments, "--nodes=1", "--ntasks=1"])
        is_closed += f" || {{ {step} \\\n    {command}; dist_closed; }}"
    return [
        "dist_closed() {",
        f"  case $? in {ours}) dist_status=$(($? - {AFTERMATH_OFFSET})) ;; *) false ;; esac",
        "}",
        f'if [ "$dist_status" != 0 ] && [ "$dist_status" != {os.EX_TEMPFAIL} ]; then',
        "  dist_said=$([ -f /proc/$$/fd/2 ] && tail -c +$((dist_logged + 1)) /proc/$$/fd/2 | tail -c 2000)",
        f"  {command}",
        f"  {is_closed} || dist_move_off",
        "fi",
    ]


def _start_with_srun(request: Request) -> list[str]:
    stem = '"${dist_logs//%/%%}/${dist_job}_%t_log'
    logs = f'--output={stem}.out"' + ("" if request.stderr_to_stdout else f' --error={stem}.err"')
    # The supervisors end a run themselves, after they have said why.
    fixed = f"--unbuffered --open-mode=append --kill-on-bad-exit=0 --wait={_SRUN_WAIT_S}"
    return [
        "export SLURM_EXPORT_ENV=ALL  # after `sbatch --export=NONE`, srun would drop the setup's variables",
        f"srun {fixed} {logs} "
        f"{shlex.join([*(request.srun_arguments or []), *request.users_srun_arguments])} \\",
        f"  {_python(request)}",
    ]


def _start_directly(request: Request) -> list[str]:
    stem = '"$dist_logs/${dist_job}_0_log'
    errors = "2>&1" if request.stderr_to_stdout else f'2>>{stem}.err"'
    return [
        f'{_python(request)} >>{stem}.out" {errors} &',
        "dist_task=$!",
        """trap 'kill -TERM "$dist_task"' TERM; trap 'kill -USR2 "$dist_task"' USR2""",
        'while kill -0 "$dist_task" 2>/dev/null; do wait "$dist_task"; done  # a trap ends `wait` early',
        'wait "$dist_task"',
    ]
