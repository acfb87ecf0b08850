"""`Checkpointer`: saves and restores the state of an app's own training loop."""

import contextlib
import operator
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from dist_runtime.compat import guards, internals
from dist_runtime.errors import CheckpointError
from dist_runtime.protocol.rank_messages import UNEQUAL_STEPS
from dist_runtime.rank import link, stopping, warnings
from dist_runtime.rank.checkpoint import loaders, node_memory, randomness, tracing
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory
from dist_runtime.rank.checkpoint.entries import Entries
from dist_runtime.rank.checkpoint.epochs import Batches
from dist_runtime.rank.checkpoint.manager import CheckpointManager, SaveOptions
from dist_runtime.rank.checkpoint.reader import Restored
from dist_runtime.rank.checkpoint.restoring import Restorer
from dist_runtime.rank.checkpoint.snapshotter import Snapshotter
from dist_runtime.rank.checkpoint.state import LoopState
from dist_runtime.rank.runtime import init

T = TypeVar("T")


class Checkpointer:
    """Saves a run's state as it trains and when it must stop, and restores it in the next attempt.

    Every rank makes one with the same arguments, and makes the same calls on it.

    Args:
        state: By name: modules, optimizers, anything else with `state_dict()` and `load_state_dict()`, and
            dicts, lists, tensors and random generators.
        every_steps: Save each time the steps done are a multiple of this.
        every_s: Save this long after the last save. With neither, the cost of a save sets the interval.
        keep: How many checkpoints to keep.
        directory: Where they are read and written. By default `checkpoints` in the run's folder.
        per_rank: The names of modules and optimizers that differ by rank, such as pipeline stages.
        background: Whether periodic saves are written while training goes on. By default, if memory allows.
            With False, no snapshots are kept in memory either.
        start_from: Another run's folder, its `checkpoints` or one checkpoint, to go on from while this run
            has none of its own. It is only read, and optimizer settings that the app has changed take effect.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_s: float | None = None,
        keep: int = 2,
        directory: str | os.PathLike[str] | None = None,
        per_rank: Collection[str] = (),
        background: bool | None = None,
        start_from: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f'The state is a {type(state).__name__}. Pass a dict, like {{"model": model}}.')
        guards.check(internals.FILE_PREFIX)
        options = SaveOptions(every_steps, every_s, keep)
        entries = Entries(state, [per_rank] if isinstance(per_rank, str) else per_rank)
        self._runtime = runtime = init()
        self._state = LoopState(entries, runtime, background)
        self._epochs = self._state.epochs
        self._given = runtime.output_dir / "checkpoints" if directory is None else Path(directory).absolute()
        self._is_own_folder = directory is None
        self._start_from = Path(start_from).absolute() if start_from else None
        self._inherited: Restored | None = None  # another run's, in the folder that this one writes into
        self._manager = CheckpointManager(
            options,
            tracing.folder_for(self._given),
            self._state,
            runtime.devices,
            entries={name: id(value) for name, value in state.items()},
            may_be_foreign=not self._is_own_folder,
        )
        if background is not False and (memory := node_memory.of_this_rank()):
            self._manager.saver.snapshotter = Snapshotter(self._state, memory, self._manager.collective)
        self._training = self._manager.training
        self._training.objects = entries.identities()
        self._steps = 0
        self._last_step: int | None = None  # known inside steps()
        self._has_begun = False
        self._restored: Restored | None = None  # until a loop has got to its step

    def restore(self) -> int:
        """Load the newest checkpoint, if there is one. Returns the number of steps done."""
        manager = self._manager
        manager.saver.await_writes()
        manager.run.commit_rescued(manager.directory.path)
        if self._is_own_folder and manager.collective.rank == 0:  # in another's, a save may be under way
            manager.directory.sweep_up()
        if not self._has_begun:
            self._state.note_as_built(may_be_trained=manager.run.has_trained_part_of(self._training))
        self._restored = restored = self._load()
        if restored is not None:
            self._steps = restored.step
            self._epochs.apply(restored.place, restored.random_state)
            self._apply_random_state(restored)
            self._training.is_saved_by_hand = restored.is_saved_by_hand
            self._training.has_new_settings = restored.is_for_new_settings
            manager.saver.keeps_older = restored.left_weights_behind
        manager.begin(self._steps, check=lambda _: None)
        self._has_begun = True
        return self._steps

    def steps(self, n: int) -> Iterator[int]:
        """Yield what is left of `range(n)`, and save after the last.

        It restores first, unless `restore()` has been called. A turn of the loop without `step()` gets one.
        """
        if operator.index(n) < 0:
            raise ValueError(f"steps() takes the number of steps in all, which cannot be {n}.")
        if not self._has_begun:
            self.restore()
        return self._run_steps(n)

    def epochs(self, loader: Iterable[T], n: int) -> Iterator[tuple[int, Batches[T]]]:
        """Yield the epochs and batches that are left of `n` epochs, and save after the last.

        It restores first, unless `restore()` has been called.
        """
        if isinstance(loader, Iterator) and not loaders.is_stateful(loader):
            raise TypeError("epochs() goes through the loader many times. Pass the loader, not an iterator.")
        if not self._has_begun:
            self.restore()
        self._compare_lengths(loader)
        return self._run_epochs(loader, n)

    def step(self) -> None:
        """Count one step as done, and save if that is due.

        Raises:
            Interrupted: The run must stop, and this step is saved.
            CheckpointError: This save has failed, or the one before it in the background.
        """
        if not self._has_begun:
            self._begin_afresh()
        if self._inherited is not None:
            self._take_over_folder(is_done=False)
        self._steps += 1
        self._epochs.mark_step()
        # At its last step, the run may yet finish.
        if self._manager.step(self._steps) and not (
            self._steps == self._last_step or self._epochs.is_on_last_batch
        ):
            self._manager.stop()

    def save(self, name: str | None = None) -> None:
        """Save now. Returns once the checkpoint is committed.

        Args:
            name: Keep it apart, in a subfolder of this name. It replaces the last of that name, is never
                pruned, and is not resumed from.
        """
        if self._manager.run.has_stopped:  # in a `finally`, on the way out from the stop's own save
            return
        if not self._has_begun:
            self._begin_afresh()
        self._take_over_folder(is_done=False)
        if name is not None:
            self._manager.saver.save_apart(self._steps, name)
            return
        if not self._training.has_stepped:  # a loop that tells its steps to should_stop() alone
            self._steps = max(self._steps, stopping.answered_at() or 0)
        self._training.is_saved_by_hand = self._state.is_saved_by_hand = not self._steps
        self._manager.save(self._steps)

    def _run_steps(self, n: int) -> Iterator[int]:
        first = self._steps
        self._take_over_folder(is_done=first >= n)
        self._manager.expect(n)
        self._training.steps_asked = n
        if self._restored is not None and 0 < self._restored.step == first <= n:
            # Again, as the app may have drawn from it since, such as by building another model.
            self._apply_random_state(self._restored)
            self._apply_modes(self._restored)
            self._restored = None
        for step in range(first, n):
            self._last_step = n
            yield step
            if self._steps == step:
                self.step()
            elif self._steps != step + 1:
                warnings.warn(
                    "A turn of the loop over steps() has called step() more than once, so a resumed run "
                    "would skip turns. Call it once, last in the turn."
                )
        self._manager.saver.await_writes()
        if self._steps > first and self._training.saved_step != self._steps:
            self.save()
        self._manager.finish(self._steps)

    def _run_epochs(self, loader: Iterable[T], n: int) -> Iterator[tuple[int, Batches[T]]]:
        first = self._steps
        self._take_over_folder(is_done=self._inherited is not None and self._inherited.place["epoch"] >= n)
        if self._restored is not None and self._restored.step == first:
            self._apply_modes(self._restored)
            self._restored = None

        has_resumed_an_epoch = False  # after its last batch, what follows that still changes the state

        def save_changes() -> None:
            if self._steps > first or (has_resumed_an_epoch and not self._training.is_read_only):
                self.save()

        with contextlib.closing(self._epochs.run(loader, n, at_end=save_changes)) as epochs:
            for epoch, batches in epochs:
                has_resumed_an_epoch |= batches.start > 0
                # A step may be several batches, which shows only once an epoch is done.
                per_epoch = self._steps / epoch if epoch and not batches.start else loaders.length(loader)
                if per_epoch:
                    self._manager.expect(round(per_epoch * n))
                yield epoch, batches
        self._manager.finish(self._steps)

    def _load(self) -> Restored | None:
        """Load from this Checkpointer's folder or, while that is empty, from the one that it was given."""
        manager, source = self._manager, self._manager.directory
        restorer = Restorer(self._state, manager.collective)
        restored = manager.saver.rescue(restorer.restore_draft) or restorer.restore(source)
        if restored is None and (manager.is_in_subfolder or tracing.folder_for(self._given) != self._given):
            other = CheckpointDirectory(source.path.parent if manager.is_in_subfolder else self._given)
            if not manager.run.has_twin(self._training) and (
                restored := restorer.restore(other, if_it_fits=True)
            ):
                source = other
        if restored is None and self._start_from is not None:
            self._training.is_read_only = True
            return restorer.start_from(self._start_from, source.path.name if manager.is_in_subfolder else "")
        if restored is not None and not restored.is_of_this_run and source is manager.directory:
            self._inherited = restored
        first = manager.run.predecessor(self._training, source.path)
        is_second = first is not None
        # With other entries, it reads a part of the first one's, as for an evaluation, and saves elsewhere.
        if first is not None and first.folder == self._training.folder:
            warnings.warn(
                f"A second Checkpointer of this run restores from {source.path}, so it goes on from what the "
                "first has saved there. If it is for a new training, such as another fold, give it a folder "
                'of its own: Checkpointer(..., directory=rt.output_dir / "fold-2").'
            )
        self._training.is_read_only = restored is not None and (is_second or not restored.is_of_this_run)
        return restored

    def _take_over_folder(self, is_done: bool) -> None:
        """Note that this run trains in its folder, and warn if it goes on from another run's steps there."""
        self._manager.occupy()
        inherited, self._inherited = self._inherited, None
        # Without our launchers, one run may be started again and again with a fixed `directory`.
        if inherited is not None and (inherited.is_in_its_runs_folder or is_done or link.current()):
            self._manager.inherit(is_done)

    def _apply_random_state(self, restored: Restored) -> None:
        if restored.random_state is not None and self._manager.run.is_newest_restored(restored.saved_at):
            randomness.apply(restored.random_state, self._runtime.devices)

    def _apply_modes(self, restored: Restored) -> None:
        """Only as a loop goes on. `restore()` alone leaves them, for an evaluation that has set its own."""
        self._state.entries.set_modes(restored.modes)

    def _begin_afresh(self) -> None:
        def refuse_checkpoints(_: object) -> None:
            if self._start_from is not None:
                raise CheckpointError("start_from has not been read. Call restore() first")
            if self._manager.directory.newest_first():
                raise CheckpointError(
                    "it holds checkpoints already. Call restore() first, to go on from them"
                )

        self._state.note_as_built(may_be_trained=True)
        self._manager.begin(self._steps, refuse_checkpoints)
        self._has_begun = True

    def _compare_lengths(self, loader: Iterable[object]) -> None:
        self._manager.saver.await_writes()
        are_unequal = self._manager.collective.together(
            "Starting the epochs", lambda: loaders.length(loader), lambda found: len(set(found)) > 1, bool
        )
        if are_unequal:
            warnings.warn(UNEQUAL_STEPS)
