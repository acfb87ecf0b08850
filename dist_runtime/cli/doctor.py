"""`dist-sweep doctor`: what this site does to a job, and whether a small one works."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dist_runtime.cli.selection import open_sweep
from dist_runtime.compat import internals
from dist_runtime.errors import UsageError
from dist_runtime.scheduler import site
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.slurm import require_slurm, send_warning
from dist_runtime.sweep.cancel import cancel_runs
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState

_WARN_AGAIN_S = 10
_DEFAULT_KEYS = ["nodes=2", "timeout_min=5", "max_restarts=0", "rendezvous_timeout_s=120", "name=dist-doctor"]
_ADVICE = {
    "No module named|No such file|not found": (
        "The nodes cannot start this Python. Keep it on a shared file system, or set setup or python."
    ),
    "wrote no log": "Run doctor from a folder on a file system that the nodes share.",
    "never arrived|cannot be reached|did not answer|[Gg]loo": (
        "The nodes do not reach each other. Try network_interface=NAME, and ask about firewalls."
    ),
    "time limit|saved nothing": (
        "The warning did not lead to a save. Look in the job's logs for what stands between srun and Python."
    ),
    "NCCL|nccl": "Run it again with NCCL_DEBUG=INFO, and try NCCL_SOCKET_IFNAME or NCCL_IB_DISABLE=1.",
}


def describe_site() -> Iterator[tuple[str, str]]:
    """Yield a topic and a finding for each of the site's settings that matters to a run."""
    require_slurm()
    try:
        yield from findings(site.read_config(), site.read_partitions())
    except SlurmError as error:
        raise UsageError(f"SLURM does not answer ({error}). Try again later, or on a login node.") from None
    if accounts := site.accounts():
        yield "Accounts", f"{', '.join(accounts)}; by default {site.default_account() or 'none'}"


def describe_packages() -> Iterator[tuple[str, str]]:
    """Yield what is wrong with the parts of other packages that we patch."""
    for problem in list(internals.problems()) or ["all that we patch is as we know it"]:
        yield "Packages", problem


def findings(config: Mapping[str, str], partitions: list[dict[str, str]]) -> Iterator[tuple[str, str]]:
    """Put a site's configuration and partitions into words."""
    kill_wait = config.get("KillWait", "30 sec").replace("sec", "s")
    yield "SLURM", config.get("SLURM_VERSION", "unknown version")
    if config.get("JobRequeue") == "0":
        yield "Requeue", "off by default. Our jobs ask for it, and submit a successor if that is refused"
    else:
        yield "Requeue", "allowed"
    yield (
        "Time to save",
        f"{kill_wait} after scancel or a requeue (KillWait); signal_delay_s before a time limit",
    )
    yield "Preemption", f"{config.get('PreemptMode', 'OFF')} ({config.get('PreemptType', 'none')})"
    for partition in partitions:
        mode, grace_s = partition.get("PreemptMode", "OFF"), int(partition.get("GraceTime") or 0)
        notice = f"{grace_s} s of notice" if grace_s else f"no notice, so a save must fit into {kill_wait}"
        name = partition["PartitionName"] + " (default)" * (partition.get("Default") == "YES")
        fate = "not preempted" if mode == "OFF" else f"preempted by {mode} with {notice}"
        yield f"  {name}", f"at most {partition.get('MaxTime')}; {fate}"
    if "qos" in config.get("PreemptType", ""):
        yield "  QOS", "the QOS sets the mode and the notice here: see `sacctmgr show qos`"
    longest = site.longest_array(config)
    yield (
        "Arrays",
        f"up to {longest} jobs; larger sweeps are split"
        if longest > 1
        else "off; each job is submitted alone",
    )
    has_accounting = "slurmdbd" in config.get("AccountingStorageType", "")
    yield (
        "Accounting",
        "on; at a submit limit, runs are fed in"
        if has_accounting
        else "off, which is fine: nothing needs sacct",
    )


def rehearse(keys: Sequence[str], preset: Path | None, patience_s: float) -> tuple[bool, str]:
    """Submit a small job with these launcher keys, and warn it as its time limit would.

    Returns whether it saved, was requeued and completed, and what to tell the user.
    """
    launcher = _choice_of(preset)
    try:
        folder = Path(tempfile.mkdtemp(prefix="dist-doctor-", dir=Path.cwd()))
    except OSError as error:
        raise UsageError(
            f"This folder cannot be written ({error.strerror}). Run doctor where your sweeps will go."
        ) from None
    given = [
        key if "hydra.launcher." in key else re.sub(r"^\+*", r"\g<0>hydra.launcher.", key) for key in keys
    ]
    fixed = [
        f"hydra.sweep.dir={folder.name}",
        "hydra.launcher.wait=false",
        "hydra.launcher.max_num_timeout=1",
        "++hydra.launcher.runs_at_once=1",
        "++hydra.launcher.runs_per_gpu=1",
    ]
    defaults = [f"hydra.launcher.{key}" for key in (*_DEFAULT_KEYS, "snapshot=false")]
    command = [sys.executable, "-m", "dist_runtime.cli.allreduce", "-m", *defaults, *given, *fixed]
    command += launcher
    submitted = subprocess.run(command, capture_output=True, text=True)
    if submitted.returncode != 0:
        shutil.rmtree(folder)
        return False, _why_not_submitted(submitted.stderr)
    view = _await(open_sweep(str(folder)).sweep_state, patience_s)
    if view.state == "completed":
        shutil.rmtree(folder, ignore_errors=True)
        return True, str(view.result)
    if view.is_live:
        account = (
            f"Cancelled after {patience_s:.0f} s, while still {view.state}: {view.reason or 'no reason'}."
        )
        return False, f"{account}\nTry another partition, or a longer --timeout. Its files are in {folder}"
    account = display.explain(view, in_full=True)
    advice = next((f"{advice}\n" for pattern, advice in _ADVICE.items() if re.search(pattern, account)), "")
    return False, f"{account}\n{advice}Its files are in {folder}"


def _why_not_submitted(stderr: str) -> str:
    if missing := re.search(r"Interpolation key '(.*?)' not found", stderr):
        key = re.search(r"full_key: (?:hydra\.launcher\.)?(\S+)", stderr)
        return (
            f"The preset reads ${{{missing[1]}}} from your app's config, which doctor does not have. "
            f"Give doctor a value for the key that uses it, as in {key[1] if key else 'KEY'}=VALUE."
        )
    if "Could not override 'hydra.launcher.max_restarts'" in stderr:
        return "The preset is not yet one of dist_slurm. Make its first line `defaults: [dist_slurm]`."
    hint = "Give doctor the keys that your jobs need here, such as partition=NAME account=NAME, or nodes=1."
    return f"{stderr.partition('Set the environment variable')[0].strip()}\n{hint}"


def _choice_of(preset: Path | None) -> list[str]:
    if preset is None:
        return ["hydra/launcher=dist_slurm"]
    if preset.absolute().parent.parts[-2:] != ("hydra", "launcher"):
        raise UsageError(f"{preset} is no preset. Give a file such as conf/hydra/launcher/my_site.yaml.")
    return [f"hydra/launcher={preset.stem}", f"--config-dir={preset.absolute().parents[2]}"]


def _await(sweep_state: SweepState, patience_s: float) -> RunState:
    deadline, is_warned = time.monotonic() + patience_s, False
    try:
        while (
            view := sweep_state.look(asking=sweep_state.scheduler.is_due())[0]
        ).is_live and time.monotonic() < deadline:
            if not is_warned and view.last and view.last.steps and view.job_id:
                uses_srun = sweep_state.contents.group_of(view).keys.get("use_srun", True)
                is_warned = send_warning(view.job_id, to_batch_script=not uses_srun)
                if not is_warned:
                    time.sleep(_WARN_AGAIN_S)
            sweep_state.scheduler.pause()
    finally:
        cancel_runs(sweep_state, [0])
    return view
