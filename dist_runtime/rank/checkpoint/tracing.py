"""A rank's part in `check_resume`: it notes the state after each step, and stops where it is told to."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from dist_runtime.protocol.rank_messages import Rehearsing
from dist_runtime.rank import hydra_run, link, stopping
from dist_runtime.rank.checkpoint import digests, randomness
from dist_runtime.record import trace
from dist_runtime.record.plan import ResumeCheck


@dataclass(frozen=True)
class Observation:
    """A training's state after a step."""

    state: Mapping[str, object]
    epoch: int | None  # that the step was in


class Tracer:
    """Writes this rank's trace. Once that is long enough, it ends the run as completed."""

    def __init__(self, supervisor: link.Link, check: ResumeCheck) -> None:
        assignment = supervisor.assignment
        self._supervisor, self._steps = supervisor, check.steps
        self._path = assignment.run_record.trace_file(assignment.rank)
        self._restart_after = next(iter(check.restarts_after[assignment.attempt :]), None)
        self.has_asked_to_stop = False
        self._first = min(trace.read(self._path), default=None)

    def note(self, step: int, observation: Observation, training: int) -> None:
        """Note the state of the run's training with this number, after this step of the run."""
        self._first = step if self._first is None else self._first
        if step >= self._first + self._steps:
            trace.append(self._path, trace.Step(step, is_past_the_end=True))
            sys.exit(0)
        which = f" of Checkpointer {training + 1}" if training else ""
        state = {
            path + which: checksum
            for name, entry in observation.state.items()
            for path, checksum in digests.of_state(name, entry)
        }
        gpus = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
        random = digests.combine(list(digests.of_state("", randomness.capture(gpus))))
        trace.append(self._path, trace.Step(step, state, random, observation.epoch))
        if self._restart_after is not None and step >= self._restart_after:
            self._restart_after, self.has_asked_to_stop = None, True
            self._supervisor.send(Rehearsing())
            stopping.listen().want_stop()


def folder_for(path: Path) -> Path:
    """Where checkpoints that are meant for this folder go. The check writes none outside its own runs."""
    inside = hydra_run.output_dir()
    return (
        path
        if tracer() is None or path.is_relative_to(inside)
        else inside / "elsewhere" / path.relative_to("/")
    )


@functools.cache
def tracer() -> Tracer | None:
    """This rank's, if the run is one of `check_resume`."""
    supervisor = link.current()
    check = supervisor.assignment.run.check if supervisor else None
    return Tracer(supervisor, check) if supervisor and check else None
