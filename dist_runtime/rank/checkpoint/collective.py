"""How ranks coordinate a save or a restore: through the store, all report, and rank 0 answers."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from msgspec import Struct, convert
from msgspec.structs import replace

from dist_runtime.errors import CheckpointError, PeerCheckpointError
from dist_runtime.protocol import progress
from dist_runtime.rank import collectives, stores
from dist_runtime.system import disk, files

T = TypeVar("T")


class _Outcome(Struct, frozen=True):
    """What a function returned on a rank, or the error that it raised."""

    rank: int
    value: Any = None
    error: str | None = None
    may_pass: bool = False


class StoreCollective:
    """A gather and a broadcast that need no process group, and that pass errors on.

    Args:
        patience_s: How long after its first refusal to write, a disk's errors are marked as passing.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int, patience_s: float = 0) -> None:
        self._patience_s, self._patient_until = patience_s, math.inf
        self._store, self.rank, self.world_size = store, rank, world_size
        self._turn = 0

    def renew_patience(self) -> None:
        """Note that the disk works."""
        self._patient_until = math.inf

    def together(
        self, doing: str, each: Callable[[], object], then: Callable[[list[Any]], T], answer: type[T]
    ) -> T:
        """Run `each` on every rank, and `then` on rank 0 with what they returned, as JSON.

        If any of that raises, every rank raises a CheckpointError with the same message.
        """
        self._turn += 1
        outcome, cause = self._attempt(each)
        try:
            with collectives.joining("a save or restore", self.world_size):
                stores.barrier(self._store, str(self._turn), outcome, self.world_size, waits=self.rank == 0)
                if self.rank == 0:
                    cause = self._answer(then) or cause
                final = files.decode(self._store.get(f"{self._turn}/answer"), _Outcome)
        except dist.DistStoreError as error:
            raise CheckpointError(
                f"{doing} timed out waiting for other ranks. "
                "Every rank must make the same Checkpointer calls."
            ) from error
        except dist.DistNetworkError:
            if outcome.error is None:
                raise
            # Rank 0 has heard of our error and left with the store. That must not hide the error.
            final = replace(outcome, may_pass=False)
        if final.error is not None:
            kind = CheckpointError if final.rank == self.rank else PeerCheckpointError
            failure = kind(f"{doing} failed on rank {final.rank}: {final.error}")
            failure.may_pass = final.may_pass
            raise failure from cause
        return convert(final.value, answer)

    def _answer(self, then: Callable[[list[Any]], object]) -> Exception | None:
        outcomes = sorted(stores.read_all(self._store, str(self._turn), _Outcome), key=lambda each: each.rank)
        final, cause = next((each for each in outcomes if each.error is not None), None), None
        if final is None:
            final, cause = self._attempt(lambda: then([each.value for each in outcomes]))
        if final.may_pass:  # by rank 0's clock, so that all ranks give up together
            self._patient_until = min(self._patient_until, time.monotonic() + self._patience_s)
            final = replace(final, may_pass=time.monotonic() < self._patient_until)
        self._store.set(f"{self._turn}/answer", files.encode(final).decode())
        # All have read the last turn's, or they would not be here.
        stores.delete_barrier(self._store, str(self._turn - 1))
        self._store.delete_key(f"{self._turn - 1}/answer")
        return cause

    def _attempt(self, action: Callable[[], object]) -> tuple[_Outcome, Exception | None]:
        try:
            with progress.own.busy():
                return _Outcome(self.rank, action()), None
        except CheckpointError as error:
            return _Outcome(self.rank, error=str(error)), None
        except Exception as error:
            # torch.save buries a full disk under an error about its own file position.
            root = error.__context__ if isinstance(error.__context__, OSError) else error
            return _Outcome(
                self.rank, error=f"{type(root).__name__}: {root}", may_pass=disk.is_trouble(error)
            ), error
