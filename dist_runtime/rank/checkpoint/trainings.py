"""The trainings of one run, each with a Checkpointer or a callback: their folders, turns and total of steps.

Nothing here holds a training's state, so a model is freed when the app drops it.
"""

import hashlib
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from dist_runtime.protocol import progress
from dist_runtime.rank import hydra_run, link, warnings
from dist_runtime.rank.checkpoint.turns import Turns

if TYPE_CHECKING:
    from dist_runtime.rank.checkpoint.saver import Saver

_NEVER = -1


@dataclass(eq=False)
class Training:
    """What the run knows of one training. Times are counts of the run's `step()` calls."""

    saver: "weakref.ref[Saver]"
    folder: Path
    entries: dict[str, int] | None  # the id of each; None for a framework, which saves by itself
    objects: frozenset[int] = frozenset()  # the ids of what it saves
    step: int = 0
    saved_step: int = 0
    steps_asked: int | None = None  # by the last loop over steps()
    counted: int = 0  # of its steps, in the run's total
    began_at: int = _NEVER
    stepped_at: int = _NEVER
    is_read_only: bool = False  # so far it has only restored what another training saved
    is_saved_by_hand: bool = False  # it has had save() and no step(), as one for the best model so far
    has_new_settings: bool = False  # beside those with which its checkpoint was trained
    is_due: bool = False
    is_finished: bool = False
    rescued: Callable[[], None] | None = None  # commits the snapshot that it has gone on from

    def commit_rescued(self) -> None:
        commit, self.rescued = self.rescued, None
        if commit is not None:
            commit()

    @property
    def has_begun(self) -> bool:
        return self.began_at != _NEVER

    @property
    def has_stepped(self) -> bool:
        return self.stepped_at != _NEVER


class Trainings:
    """All trainings of one run. Every rank has the same, but for which savers are still alive."""

    def __init__(self) -> None:
        self.identity = hydra_run.identity()
        self.members: list[Training] = []
        self.turns = Turns()
        self.total = 0  # the run's step, which grows from one training to the next
        self.is_due = self.must_stop = False  # a save, at the end of this iteration
        self.has_stopped = False
        self._newest_restored = _NEVER, 0.0

    def subfolder(self, folder: Path, entries: dict[str, int]) -> tuple[Path, bool]:
        """The folder that a Checkpointer has to itself below `folder`, and whether another takes `folder`."""
        names = "+".join(sorted(entries))
        if len(name := quote(names, safe="+", errors="surrogatepass")) > 100:
            name = hashlib.sha256(name.encode()).hexdigest()[:16]
        alike = [
            each
            for each in self.members
            if folder in (each.folder, each.folder.parent) and set(each.entries or ()) == set(entries)
        ]
        # Those with the same names are told apart only if they are made side by side, before any restores.
        twins = [each for each in alike if not each.has_begun and each.entries != entries]
        own = folder / (f"of-{name}-{len(twins) + 1}" if twins else f"of-{name}")
        first = next((each for each in self.members if each.folder == folder), None)
        return own, first is not None and (first not in alike or first in twins)

    def has_twin(self, training: Training) -> bool:
        """Whether the folder above this training's is that of another with the same names for its entries."""
        above = (each for each in self.members if each.folder == training.folder.parent)
        return any(set(each.entries or ()) == set(training.entries or ()) for each in above)

    def has_trained_part_of(self, training: Training) -> bool:
        """Whether another training has taken steps with some of this one's objects."""
        return any(each.step and not each.objects.isdisjoint(training.objects) for each in self.members)

    def predecessor(self, training: Training, folder: Path) -> Training | None:
        """Another training of this run that has begun in this folder."""
        others = (each for each in self.members if each is not training and each.has_begun)
        return next((each for each in others if each.folder == folder), None)

    def begin(self, training: Training, step: int) -> None:
        """Note that a training goes on from this step."""
        training.step = training.saved_step = step
        training.began_at, training.is_finished = self.turns.calls, False
        if not training.is_read_only:
            self.count(training)
        callers = [
            each
            for each in self.members
            if each.began_at == training.began_at
            and not (each.is_finished or each.is_read_only or each.is_saved_by_hand)
        ]
        self.turns.expect(sum(not any(each.objects < other.objects for other in callers) for each in callers))

    def count(self, training: Training) -> None:
        """Bring the run's total up to date with this training's step."""
        self.total += training.step - training.counted
        training.counted = training.step

    def companions(self, caller: Training) -> list[Training]:
        """The others that are saved with this one, so that they all come back from the same moment."""
        return [each for each in self.members if _accompanies(each, caller, self.must_stop)]

    def is_alone(self, training: Training) -> bool:
        """Whether this one's state is all that a restart at this moment would need."""
        others = (each for each in self.members if each is not training)
        return not (self.companions(training) or any(each.stepped_at > training.began_at for each in others))

    def commit_rescued(self, folder: Path | None = None) -> None:
        """Commit the snapshots that the run has gone on from: all, or that of one folder."""
        for each in self.members:
            if folder in (None, each.folder):
                each.commit_rescued()

    def take_due(self, caller: Training) -> list[Training]:
        """Those to save at the end of this iteration, one for each folder."""
        due = [each for each in self.members if each.is_due or (self.must_stop and each is caller)]
        self.is_due = False
        for each in due:
            each.is_due = False
        chosen = [*due, *(other for each in due for other in self.companions(each))]
        return list({each.folder: each for each in chosen}.values())

    def is_newest_restored(self, saved_at: float) -> bool:
        """Whether no newer checkpoint has been restored since the last step, so its random state holds."""
        is_newest = (self.turns.calls, saved_at) >= self._newest_restored
        self._newest_restored = max(self._newest_restored, (self.turns.calls, saved_at))
        return is_newest

    def warn_of_last_steps(self) -> None:
        """Warn if a run that has completed has not saved its last step, or had none left to take."""
        has_trained = any(
            each.has_stepped or (each.counted and not each.has_new_settings) for each in self.members
        )
        for each in self.members:
            if each.entries and each.step > each.saved_step:
                warnings.warn(
                    "The run has completed, but no checkpoint holds the last steps of "
                    f"{sorted(each.entries)}. Loop over Checkpointer.steps() or epochs() to their end, or "
                    "call save() after the loop."
                )
            if each.steps_asked is not None and each.step > each.steps_asked and not each.has_stepped:
                warnings.warn(
                    f"The run asks for {each.steps_asked} steps in all, but its checkpoint is of step "
                    f"{each.step}, so that is the step of its result. Steps count from the first run's start."
                )
            elif each.has_new_settings and each.is_finished and not has_trained:
                warnings.warn(
                    f"The run had no step left after its checkpoint's {each.step}, so its weights are those "
                    "that the old settings gave. To train on, ask for more steps or epochs in all."
                )


def _accompanies(other: Training, caller: Training, is_stopping: bool) -> bool:
    if other is caller or other.folder == caller.folder or other.entries is None or caller.entries is None:
        return False
    if not other.has_begun or other.is_finished or other.is_read_only:
        return False
    if not other.has_stepped:
        # One that shares the model is yet to be saved by hand.
        return other.step == 0 and not other.is_saved_by_hand and other.objects.isdisjoint(caller.objects)
    # One whose loop ended before this one began would get state from after its step. It does those again.
    is_concurrent = other.stepped_at > caller.began_at and other.step > other.saved_step
    return is_concurrent and (is_stopping or not other.objects <= caller.objects)


_current: Trainings | None = None


def current() -> Trainings:
    """Those of the run that this process is in."""
    global _current
    if _current is None or _current.identity is not hydra_run.identity():
        if _current is not None and link.current() is None:  # the next run of a sweep in one process
            progress.own = progress.ProgressCounters()
        _current = Trainings()
    return _current


def forget() -> None:
    """Begin again, in a process that is no longer part of the attempt."""
    global _current
    _current = None


os.register_at_fork(after_in_child=forget)
