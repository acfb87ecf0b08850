"""A rank's two snapshots in memory that its supervisor owns, and that so outlives a crash.

Each is a file in memory: a header, the tensors, and a pickle of the rest. The header is cleared before the
file is changed and written last, so a kill at any instant leaves the other file whole and this one unmarked.
"""

import functools
import os
import pickle
import resource
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import psutil

from dist_runtime.rank import link
from dist_runtime.rank.checkpoint import digests, host_buffer
from dist_runtime.rank.checkpoint.host_buffer import HostBuffer, Needs, Place
from dist_runtime.rank.checkpoint.snapshot import Snapshot
from dist_runtime.system import memory

MOST_OF_THE_ROOM = 0.25  # the app's needs may yet grow

_HEADER = struct.Struct("?QI")  # whether it is whole, the size of its tensors, and their checksum


@dataclass(frozen=True)
class Label:
    """What a snapshot is of. All ranks' parts of one have the same name."""

    name: str
    folder: str
    step: int
    run_step: int
    keeps_older: bool
    taken_at: float


class NodeMemory:
    """Fills the two files in turn.

    Args:
        sharers: How many ranks on the node draw on the job's memory, those of other slots included.
    """

    def __init__(self, fds: Sequence[int], sharers: int) -> None:
        self._files, self._sharers = [_File(fd) for fd in fds], sharers
        self._pickled_bytes = 0  # last time. The size of the app's own objects shows in no other way.

    def has_room_for(self, needs: Needs) -> bool:
        """Whether the node can spare that much for all its ranks. If not, this one gives back what it has."""
        # The pickled part is in both files, and once more while it is on its way there.
        pickled = max(needs.other_bytes, self._pickled_bytes)
        wanted = (2 * needs.mapped_bytes + 3 * pickled) * self._sharers
        held = sum(file.size for file in self._files) * self._sharers
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        below_peak = max(0, peak - psutil.Process().memory_info().rss) * self._sharers
        disk = os.fstatvfs(self._files[0].fd)  # which loaders' workers need too
        room = min(memory.available_bytes() - below_peak, disk.f_bavail * disk.f_frsize) + held
        if wanted > MOST_OF_THE_ROOM * room:
            self.release()
            return False
        return True

    @property
    def is_reserved(self) -> bool:
        return all(len(file.buffer.data) for file in self._files)

    def reserve(self, needs: Needs) -> None:
        for file in self._files:
            file.buffer.reserve(needs)

    def hold(self, snapshot: Snapshot) -> Snapshot:
        """Copy a snapshot over the older one. Every rank must be done with the newer one."""
        self._files.reverse()
        self._files[0].unmark()
        return self._files[0].buffer.hold(snapshot)

    def mark_whole(self, held: Snapshot, label: Label) -> None:
        """Add the rest of what `hold` has returned. Training may go on meanwhile."""
        self._pickled_bytes = self._files[0].seal(held, label)

    def labels(self) -> list[Label]:
        """Those of the whole snapshots."""
        return [label for file in self._files if (label := file.label())]

    def take(self, folder: str, name: str | None) -> Snapshot | None:
        """The snapshot of this name, unless it is damaged. None of the folder's can be taken again."""
        found = None
        for file in self._files:
            if (label := file.label()) and label.folder == folder:
                header = file.header()
                file.unmark()  # first, should reading it be the death of us
                found = file.load(*header[1:]) if label.name == name else found
        return found

    def release(self) -> None:
        for file in self._files:
            file.buffer.release()
            os.ftruncate(file.fd, 0)


class _File:
    def __init__(self, fd: int) -> None:
        self.fd, self.buffer = fd, HostBuffer(fd)

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def header(self) -> tuple[bool, int, int]:
        return _HEADER.unpack(os.pread(self.fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))

    def unmark(self) -> None:
        os.pwrite(self.fd, bytes(_HEADER.size), 0)

    def seal(self, held: Snapshot, label: Label) -> int:
        """Write the pickle and the header. Returns the pickle's size."""
        size, written = len(self.buffer.data), 0
        try:
            with self._open_rest(size) as file:
                pickle.dump(label, file)
                _Pickler(file, self.buffer).dump(held)
                file.flush()
                written = file.tell() - host_buffer.START - size
        finally:  # half a pickle may have filled /dev/shm
            os.ftruncate(self.fd, host_buffer.START + size + written)
        os.pwrite(self.fd, _HEADER.pack(True, size, *digests.of_tensors([self.buffer.data])), 0)
        return written

    def label(self) -> Label | None:
        is_whole, size, _ = self.header()
        if not is_whole:
            return None
        with self._open_rest(size) as file:
            label: Label = pickle.load(file)
            return label

    def load(self, size: int, checksum: int) -> Snapshot | None:
        buffer = HostBuffer(self.fd)
        buffer.reserve(Needs(size, 0))
        if digests.of_tensors([buffer.data]) != [checksum]:  # what crashed the rank may have written here
            return None
        with self._open_rest(size) as file:
            pickle.load(file)
            snapshot: Snapshot = _Unpickler(file, buffer).load()
            return snapshot

    def _open_rest(self, size: int) -> IO[bytes]:
        file = open(self.fd, "r+b", closefd=False)  # noqa: SIM115
        file.seek(host_buffer.START + size)
        return file


class _Pickler(pickle.Pickler):
    """Writes only the place of a tensor that is in the buffer."""

    def __init__(self, file: IO[bytes], buffer: HostBuffer) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places = buffer.places

    def persistent_id(self, value: object) -> Place | None:
        return self._places.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], buffer: HostBuffer) -> None:
        super().__init__(file)
        self._buffer = buffer

    def persistent_load(self, place: Any) -> object:
        return self._buffer.view(place)


def of_this_rank() -> NodeMemory | None:
    """None if the rank has no supervisor, or the run is to do without snapshots."""
    supervisor = link.current()
    return _of(supervisor) if supervisor and supervisor.assignment.takes_snapshots else None


@functools.cache
def _of(supervisor: link.Link) -> NodeMemory:
    return NodeMemory(supervisor.snapshot_fds, supervisor.assignment.ranks_on_node)
