"""A rank's life: look like a fresh `python app.py`, run the task, and say how it went."""

import functools
import os
import signal
import sys
from typing import NoReturn

import wrapt

from dist_runtime.compat import accelerate, cpython, frozen_code, hydra_main, lightning, sigterm
from dist_runtime.compat.submitit import adapt_export
from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Terminated
from dist_runtime.rank import collectives, warnings
from dist_runtime.rank.link import Link, open_link
from dist_runtime.system import processes
from dist_runtime.worker import run_task, streams
from dist_runtime.worker.outcome import Outcome


def main() -> NoReturn:
    """Start a rank in a fresh interpreter, as with `preload=false`."""
    run(int(sys.argv[1]))


def run(link_fd: int) -> NoReturn:
    """Be a rank: take the assignment from this link, run the task, and exit."""
    link = open_link(link_fd)
    progress_fd, stacks_fd = link.probe_fds
    progress.own = progress.ProgressCounters(progress_fd)
    progress.own.answer_dumps(stacks_fd)
    outcome = Outcome(link)
    try:
        _prepare_process(link)
        if link.assignment.layout.world_size > 1:
            collectives.report_when_quiet(link.send, outcome.describe)
        hydra_main.reach_task(link.assignment, lambda task: run_task.run_task(task, link.assignment, outcome))
    except BaseException as error:
        outcome.raised(error)
    sys.exit(outcome.exit_status)


def _prepare_process(link: Link) -> None:
    os.environ.update(link.assignment.env)
    streams.set_up(link.assignment, link.relay_fd)
    progress.own.note_stderr_size()
    _reseed()
    frozen_code.import_from(link.assignment.code)
    frozen_code.warn_of_edits(warnings.warn)
    cpython.set_multiprocessings_folder(link.assignment.scratch_dir)
    wrapt.register_post_import_hook(_adapt_torch, "torch")
    layout = link.assignment.layout
    wrapt.register_post_import_hook(functools.partial(adapt_export, layout), "submitit.helpers")
    lightning.renew_rank()
    lightning.adapt_on_import(layout)
    accelerate.adapt_on_import(layout, link.assignment.rank % layout.ranks_per_node)
    # Where SLURM signals every descendant, the warning is still the supervisor's to act on.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    sigterm.note_arrivals()
    sigterm.on_sigterm(lambda: link.send(Terminated()))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.NOTICES)


def _reseed() -> None:
    """Seed NumPy and torch afresh.

    Forked ranks would all draw the fork server's numbers. Python's own generator reseeds by itself.
    """
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _adapt_torch(_torch: object) -> None:
    from dist_runtime.compat import torch_patches, torch_versions
    from dist_runtime.rank import stores

    torch_versions.switch_flight_recorder_on()
    torch_patches.check_torch()
    torch_patches.destroy_gloo_without_the_gil()
    torch_patches.replace_store_creation(stores.store_for_a_group)
