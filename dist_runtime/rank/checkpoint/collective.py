"""The one way in which ranks coordinate a save or a restore: all report, and rank 0 answers."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from msgspec import Struct, convert

from dist_runtime.errors import CheckpointError, PeerCheckpointError
from dist_runtime.protocol import progress
from dist_runtime.rank import collectives, stores
from dist_runtime.system import files

T = TypeVar("T")


class _Word(Struct, frozen=True):
    rank: int
    value: Any = None
    error: str | None = None


class StoreCollective:
    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._store, self.rank, self.world_size = store, rank, world_size
        self._turn = 0

    def together(
        self, doing: str, each: Callable[[], object], then: Callable[[list[Any]], T], answer: type[T]
    ) -> T:
        """Run `each` on every rank, and `then` on rank 0 with what they returned, as JSON.

        If any of that raises, every rank raises a CheckpointError with the same message.
        """
        self._turn += 1
        word, cause = self._attempt(each)
        stores.append(self._store, f"{self._turn}/words", word)
        if self._store.add(f"{self._turn}/count", 1) == self.world_size:
            self._store.set(f"{self._turn}/all", "")
        try:
            with collectives.joining("a save or restore", self.world_size):
                if self.rank == 0:
                    cause = self._answer(then) or cause
                verdict = files.decode(self._store.get(f"{self._turn}/answer"), _Word)
        except dist.DistStoreError as error:
            raise CheckpointError(
                f"{doing} timed out waiting for other ranks. "
                "Every rank must make the same Checkpointer calls."
            ) from error
        if verdict.error is not None:
            kind = CheckpointError if verdict.rank == self.rank else PeerCheckpointError
            raise kind(f"{doing} failed on rank {verdict.rank}: {verdict.error}") from cause
        return convert(verdict.value, answer)

    def _answer(self, then: Callable[[list[Any]], object]) -> Exception | None:
        self._store.wait([f"{self._turn}/all"])
        words = sorted(stores.read_all(self._store, f"{self._turn}/words", _Word), key=lambda word: word.rank)
        verdict, cause = next((word for word in words if word.error is not None), None), None
        if verdict is None:
            verdict, cause = self._attempt(lambda: then([word.value for word in words]))
        self._store.set(f"{self._turn}/answer", files.encode(verdict).decode())
        for name in ("words", "count", "all", "answer"):  # all have read the last turn's, or were not here
            self._store.delete_key(f"{self._turn - 1}/{name}")
        return cause

    def _attempt(self, action: Callable[[], object]) -> tuple[_Word, Exception | None]:
        try:
            with progress.own.busy():
                return _Word(self.rank, action()), None
        except CheckpointError as error:
            return _Word(self.rank, error=str(error)), None
        except Exception as error:
            # torch.save buries a full disk under an error about its own file position.
            root = error.__context__ if isinstance(error.__context__, OSError) else error
            return _Word(self.rank, error=f"{type(root).__name__}: {root}"), error
