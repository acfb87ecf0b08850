"""The SLURM lab (tests/lab/README.md), as the tests drive it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from dist_runtime.system.hostlist import expand_hosts
from support import ROOT, wait_for

SCRIPT = str(ROOT / "tests" / "lab" / "slurm-lab")
CAN_LIMIT_MEMORY = all(
    Path("/sys/fs/cgroup", name, "tasks").exists() for name in ("memory", "cpuset", "freezer")
)
AS_NOBODY = ["setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups", "env", "HOME=/tmp"]


def why_unavailable():
    if os.geteuid() != 0:
        return "the SLURM lab needs root, to make namespaces"
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    missing = [name for name in ("slurmctld", "slurmd", "munged", "ip") if not shutil.which(name, path=path)]
    if missing:
        return f"the SLURM lab needs {', '.join(missing)}; on Debian, scripts/test installs them"
    probe = subprocess.run(
        ["unshare", "--pid", "--net", "--fork", "--mount-proc", "true"], capture_output=True
    )
    return "the SLURM lab cannot make namespaces here" if probe.returncode else None


class Lab:
    def __init__(self, *options):
        self.dir = Path(tempfile.mkdtemp(prefix="slurm-lab-"))
        self.prefix = [SCRIPT, "run", str(self.dir)]
        chosen = shlex.split(os.environ.get("SLURM_LAB_OPTIONS", ""))
        subprocess.run([SCRIPT, "up", self.dir, *chosen, *options], check=True)

    @property
    def release(self):
        """Such as "22.05"."""
        return re.search(r"\d\d\.\d\d", self.run("sinfo", "--version"))[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        subprocess.run([SCRIPT, "down", self.dir], check=True)
        shutil.rmtree(self.dir)

    @staticmethod
    def sharing_python():
        return [word for path in {sys.base_prefix, sys.prefix, str(ROOT)} for word in ("--share", path)]

    def run(self, *command):
        done = subprocess.run([*self.prefix, *command], cwd="/", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def on(self, node, *command):
        return self.run(SCRIPT, "_on", str(self.dir), node, *command)

    def kill_node(self, node):
        subprocess.run([SCRIPT, "kill-node", self.dir, node], cwd="/", check=True)

    def start_node(self, node):
        subprocess.run([SCRIPT, "start-node", self.dir, node], cwd="/", check=True)

    def job(self, job_id, field):
        return self.run("squeue", "-h", "-t", "all", "-j", job_id, "-O", f"{field}:|").rstrip("|")

    def excluded(self, job_id):
        hosts = re.search(r"ExcNodeList=(\S+)", self.run("scontrol", "show", "job", job_id))[1]
        return [] if hosts == "(null)" else expand_hosts(hosts)

    def final_state(self, job_id):
        def state_if_over():
            state = self.job(job_id, "State")
            return state not in ("PENDING", "RUNNING", "COMPLETING", "SIGNALING") and state

        return wait_for(state_if_over, f"job {job_id} to end")

    def limit_submitted_jobs(self, most):
        """It needs `--accounting`, with limits enforced."""
        self.run("sacctmgr", "-i", "modify", "qos", "normal", "set", f"MaxSubmitJobsPerUser={most}")
        shown = "sbatch --test-only --wrap true; scontrol show assoc_mgr"
        wait_for(lambda: f"MaxSubmitJobsPU={most}" in self.run("sh", "-c", shown), "the limit")

    def preempt(self, node):
        self.run("sbatch", "-o", "/dev/null", "-p", "urgent", "--exclusive", "-w", node, "--wrap", "true")

    def empty_queue(self):
        if live := self.run("squeue", "-h", "-o", "%i", "-r").split():
            subprocess.run([*self.prefix, "scancel", *live], cwd="/", capture_output=True)
        wait_for(lambda: not self.run("squeue", "-h"), "the queue to empty")
