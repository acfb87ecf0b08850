"""Random faults, thrown at a sweep that runs on the lab."""

import contextlib
import dataclasses
import errno
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter, defaultdict

import psutil

from support import disks, loops, snapshots, training
from support.lab import CAN_LIMIT_MEMORY

FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 4)), int(os.environ.get("CHAOS_SEED", 54))
EPOCHS = min(100, 6 * FAULTS)  # long enough to be hit several times

IS_LONG = FAULTS > 10
HAS_MEMORY_LIMITS = IS_LONG and CAN_LIMIT_MEMORY

APP = """
    from support import chaos
    rt = dist_runtime.init(timeout_s=90)

    def on_step(step, _indices=None):
        time.sleep(0.1)
        for order in HERE.glob(f"order-{cfg.x}-{rt.rank}-*") if step > 1 else []:
            order.unlink()
            chaos.obey(order.name.rpartition("-")[2])

    return chaos.train(cfg.x, cfg.recipe, on_step)
"""
DELAYS_S = {"start-up": 3, "training": 4, "save": 0, "restart": 0.5}
MOMENTS = tuple(DELAYS_S)
# Twice at one step, these are a bug by definition, and the run is right to fail.
LIKE_A_BUG = {"segfault": "fault", "exception": "exception", "sleep": "hang", "stop rank": "hang"}
SIGNALS = {
    "kill rank": (2, signal.SIGKILL),
    "terminate rank": (2, signal.SIGTERM),
    "segfault": (2, signal.SIGSEGV),
    "stop rank": (2, signal.SIGSTOP),
    "kill loader worker": (3, signal.SIGKILL),
    "kill template": (1, signal.SIGKILL),
    "kill supervisor": (0, signal.SIGKILL),
    "freeze supervisor": (0, signal.SIGSTOP),
}
ORDERS = ("exception", "sleep", "io error", "kill in a snapshot", *["out of memory"] * HAS_MEMORY_LIMITS)
OF_THE_SITE = ("cut link", "kill node", "controller outage")
OF_THE_DISK = ("full folder", "unwritable folder")
KINDS = (*SIGNALS, *ORDERS, *OF_THE_SITE, *OF_THE_DISK, "preempt", "requeue", "time limit")


def train(index, recipe, on_step=lambda *_: None):
    """A digest of the weights. Even runs are one fixed loop, and odd ones another that is drawn at random.

    Those save seldom, and so mostly go on from snapshots.
    """
    if index % 2 == 0:
        return training.train(on_step, loading={"num_workers": 1}, epochs=EPOCHS, every_steps=3)
    drawn = dataclasses.replace(loops.Recipe.draw(random.Random(recipe)), ddp=True, every_steps=40)
    return loops.Training(drawn).run(on_step, steps=EPOCHS * loops.BATCHES)[0]


def obey(order):
    """In a rank, have one of `ORDERS` happen."""
    fsync, hoard = os.fsync, []

    def fail_once(_fd):
        os.fsync = fsync
        raise OSError(errno.EIO, "Input/output error")

    if order == "io error":
        os.fsync = fail_once
    elif order == "kill in a snapshot":
        # Not from the global generator: the training draws from that, and a save may come before the kill.
        snapshots.die_at_line(random.Random().randrange(snapshots.LINES))
    elif order == "sleep":
        time.sleep(1000)
    elif order == "out of memory":
        hoard.extend(bytearray(b"x") * 2**26 for _ in range(100))
    else:
        raise OSError("a one-off")


class Chaos:
    def __init__(self, lab, chance, ranks, is_packed):
        self.lab, self.chance, self._ranks, self._is_packed = lab, chance, ranks, is_packed
        # Beside other runs, a second kill for memory is the end by design.
        self._kinds = [kind for kind in KINDS if not (is_packed and kind == "out of memory")]
        self.kinds, self.moments = Counter(), Counter()
        self._repairs = []
        self._harms = []  # to a node or its supervisor, as (node, time)

    def torment(self, project, sweep, runs, most):
        """Throw faults until the sweep ends, or until there have been `most` in all."""
        thrown, deck = defaultdict(list), []
        while sweep.process.poll() is None and self.kinds.total() < most:
            deck = deck or self.chance.sample(self._kinds, len(self._kinds))
            moment = self.chance.choice(MOMENTS)
            index, status = self._await(moment, project, self.chance.sample(range(runs), runs))
            if status is None:
                continue
            recent = [
                *thrown[index][-3:],
                *(seen.failure.kind for seen in status.attempts[-3:] if seen.failure),
            ]
            if (family := LIKE_A_BUG.get(deck[-1], deck[-1])) in recent and deck[-1] in LIKE_A_BUG:
                deck.pop()
            elif self._throw(deck[-1], project, index, status):
                print(
                    f"{time.strftime('%X')} run {index}, attempt {len(status.attempts) - 1}: {deck[-1]} in {moment}",
                    flush=True,
                )
                thrown[index].append(family)
                self.kinds[deck.pop()] += 1
                self.moments[moment] += 1
            else:
                deck.insert(0, deck.pop())

    def was_harmed(self, node, attempt):
        """Whether we have given an attempt cause to take this node for lost. A repair comes within a minute."""
        return any(name == node and attempt.started - 60 < at < attempt.ended for name, at in self._harms)

    def finish_repairs(self):
        while self._repairs:
            self._repairs.pop().join()

    def _await(self, moment, project, indices):
        """The first of the runs to be at such a moment, and its status. None if none gets there soon."""
        deadline = time.monotonic() + 8
        while time.monotonic() < deadline:
            for index in indices:
                status = project.status(index)
                if status and status.state == "running" and _is_at(moment, project, index, status):
                    time.sleep(self.chance.random() * DELAYS_S[moment])
                    return index, status
            time.sleep(0.02)
        return None, None

    def _throw(self, kind, project, index, status):
        """False if there was nothing to hit."""
        node = self.chance.choice(status.attempts[-1].hosts)
        if kind in SIGNALS:
            return self._signal(project, status.job_id, *SIGNALS[kind])
        if kind in ORDERS:
            return bool(project.write(f"order-{index}-{self.chance.randrange(self._ranks)}-{kind}", ""))
        if kind in (*OF_THE_SITE, *OF_THE_DISK) and any(repair.is_alive() for repair in self._repairs):
            time.sleep(1)
            return False
        if kind in OF_THE_DISK:
            return self._trouble_disk(kind, (project.path / "sweep").resolve())
        # Once a link is back, neither of its ends can tell which one was cut off.
        harmed = {"cut link": status.attempts[-1].hosts, "kill node": [node]}.get(kind, [])
        self._harms += [(each, time.time()) for each in harmed]
        try:
            match kind:
                case "cut link":
                    self.lab.run("ip", "link", "set", node, "down")
                    self._repair_later(self.lab.run, "ip", "link", "set", node, "up")
                case "kill node":
                    self.lab.kill_node(node)
                    self._repair_later(self.lab.start_node, node)
                case "controller outage":
                    self.lab.run("scontrol", "shutdown", "slurmctld")
                    self._repair_later(self.lab.run, "slurmctld")
                case "preempt":
                    self.lab.preempt(node)
                case "requeue":
                    self.lab.run("scontrol", "requeue", "Incomplete", status.job_id)
                case "time limit":
                    self.lab.run("timeout", "10", "scancel", "--signal=USR2", status.job_id)
        except (AssertionError, subprocess.CalledProcessError):  # the job was between two lives
            return False
        return True

    def _trouble_disk(self, kind, folder):
        """Not while a job waits: one that SLURM starts without its log is beyond our reach."""
        states = self.lab.run("squeue", "-h", "-n", "app", "-o", "%T").split()
        if set(states) != {"RUNNING"}:
            return False
        with disks.full(folder.parent) if kind == "full folder" else disks.unwritable(folder):
            time.sleep(self.chance.choice([3, 10, 30]))
        return True

    def _signal(self, project, job_id, generation, number):
        with contextlib.suppress(psutil.Error):
            found = [each for each in project.processes() if _is_supervisor(each, job_id)]
            if self._is_packed and generation:  # each slot's fork server has one more above it
                generation += generation > 1 or self.chance.random() < 0.5
            for _ in range(generation):
                found = [child for each in found for child in each.children()]
            if found:
                victim = self.chance.choice(found)
                if generation == 0:
                    self._harms.append((victim.environ()["SLURMD_NODENAME"], time.time()))
                victim.send_signal(number)
                return True
        return False

    def _repair_later(self, action, *arguments):
        self._repairs.append(threading.Timer(self.chance.choice([3, 20, 50]), action, arguments))
        self._repairs[-1].start()


def _is_at(moment, project, index, status):
    last = status.attempts[-1]
    if moment == "save":
        return last.steps is not None and any(project.path.glob(f"sweep/{index}/checkpoints/.draft-*"))
    if moment == "training":
        return last.steps is not None
    return last.steps is None and (len(status.attempts) > 1 or moment == "start-up")


def _is_supervisor(process, job_id):
    is_ours = "python" in process.name() and "node.supervisor" in " ".join(process.cmdline())
    return is_ours and process.environ().get("SLURM_ARRAY_TASK_ID", "") == job_id.partition("_")[2]
