"""The copy in host memory that a background save is written from while training goes on.

It is kept from save to save, since copying into memory that is already there is several times quicker than
allocating it. For tensors on a GPU it is pinned, so that all copies are queued at once and awaited together.
"""

import contextlib
import copy
import itertools
import mmap
import os
import sys
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from dist_runtime.rank.checkpoint import digests
from dist_runtime.rank.checkpoint.serialisation import Serialised, Staged, serialise
from dist_runtime.rank.checkpoint.snapshot import Snapshot

START = mmap.PAGESIZE  # of the tensors in a file

_ALIGNMENT = 64
_PORTABLE = 1  # cudaHostRegisterPortable
_SCALARS = (type(None), int, float, str, bytes)

_Stageable = dict[tuple[str, str], list[torch.Tensor]]  # by the snapshot's field and the name in it


class Place(NamedTuple):
    """Where a tensor lies in a buffer."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Needs(NamedTuple):
    """The memory that a snapshot's copy takes."""

    mapped_bytes: int  # in the buffer itself
    other_bytes: int  # for the state that is pickled, and for tensors of unusual kinds


class HostBuffer:
    """Copies snapshots into memory that it keeps: its own, or that of a file in memory.

    Attributes:
        places: By id, the tensors of the last copy that lie in the buffer.
    """

    def __init__(self, fd: int = -1) -> None:
        self._fd = fd
        self.data = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.places: dict[int, Place] = {}
        self._kept: dict[Hashable, torch.Tensor] = {}
        self._forms: list[object] = []  # of the tensors that it is laid out for
        self._unpinned: _Mapping | None = None

    def is_ready_for(self, needs: Needs) -> bool:
        return len(self.data) >= needs.mapped_bytes

    def reserve(self, needs: Needs) -> None:
        """Get the memory, and have the kernel hand over every page of it now. Any thread may call it."""
        if self.is_ready_for(needs):
            return
        self.release()
        if self._fd >= 0:
            os.posix_fallocate(self._fd, START, needs.mapped_bytes)  # an error now, and no SIGBUS later
        mapping = _Mapping(self._fd, needs.mapped_bytes, offset=START if self._fd >= 0 else 0)
        with torch.inference_mode(False):
            self.data = torch.frombuffer(mapping, dtype=torch.uint8)
        self.data[:: mmap.PAGESIZE].max()
        self._unpinned = mapping

    def release(self) -> None:
        self.data, self.places, self._kept, self._unpinned = self.data.new_empty(0), {}, {}, None
        self._forms = []

    def view(self, place: Place) -> torch.Tensor:
        # A storage of its own: torch's writer would clone a view, and torch.save write its whole base.
        size = torch.Size(place.shape).numel() * place.dtype.itemsize
        storage = self.data.untyped_storage()[place.offset : place.offset + size]
        return torch.empty(0, dtype=place.dtype, device="cpu").set_(storage, 0, place.shape, place.strides)

    @torch.no_grad()
    def hold(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot that training no longer changes. The previous one must have been written."""
        stageable = _stageable(snapshot)
        live = _live_tensors(snapshot, stageable)
        if _forms(live) != self._forms:
            self.reserve(needs_of(snapshot))
            self._lay_out(live)
        gpus = {tensor.device for tensor in live.values() if tensor.is_cuda}
        if gpus and self._unpinned is not None:  # while training waits, or it could break a graph's capture
            self._unpinned.pin(self.data.data_ptr(), next(iter(gpus)))
            self._unpinned = None
        for key, tensor in live.items():
            self._kept[key].copy_(tensor, non_blocking=tensor.is_cuda)
        for device in gpus:
            torch.cuda.current_stream(device).synchronize()

        def freeze(key: tuple[str, str], state: object) -> Staged | Serialised:
            if key not in stageable:
                return serialise(state, snapshot.gpus_per_rank)
            pairs = [(tensor, self._kept[(*key, at)]) for at, tensor in enumerate(stageable[key])]
            copied = copy.deepcopy(state, memo={id(tensor): kept for tensor, kept in pairs})
            return Staged(copied, [(kept, tensor.device) for tensor, kept in pairs])

        # A weight that has a copy is checked when that is written. Training waits for the others.
        copies = {
            _address(tensor): self._kept[(*key, at)]
            for key, tensors in stageable.items()
            for at, tensor in enumerate(tensors)
        }
        weights = [(each, copies.get(_address(each))) for each in snapshot.own_weights]
        return replace(
            snapshot,
            own_weights=[kept for _, kept in weights if kept is not None],
            has_bad_weights=not digests.are_finite(each for each, kept in weights if kept is None),
            tensors={index: self._kept[index] for index in snapshot.tensors},
            buffers={
                name: {key: self._kept[name, key] for key in buffers}
                for name, buffers in snapshot.buffers.items()
            },
            own={name: freeze(("own", name), state) for name, state in snapshot.own.items()},
            extras={name: freeze(("extras", name), state) for name, state in snapshot.extras.items()},
        )

    def _lay_out(self, live: dict[Hashable, torch.Tensor]) -> None:
        self.places, self._kept, self._forms = {}, {}, []
        offsets = itertools.accumulate(map(_room_for, live.values()), initial=0)
        with torch.inference_mode(False):
            for (key, tensor), offset in zip(live.items(), offsets, strict=False):
                if _room_for(tensor):
                    strides = torch.empty_like(tensor, device="meta").stride()
                    place = Place(offset, tensor.dtype, tuple(tensor.shape), strides)
                    self._kept[key] = self.view(place)
                    self.places[id(self._kept[key])] = place
                else:
                    self._kept[key] = torch.empty_like(tensor, device="cpu", requires_grad=False)
        self._forms = _forms(live)


def needs_of(snapshot: Snapshot) -> Needs:
    """What `hold` takes for this snapshot."""
    stageable = _stageable(snapshot)
    live = _live_tensors(snapshot, stageable).values()
    pickled = tree_leaves([state for key, state in _own_states(snapshot).items() if key not in stageable])
    unusual = (tensor for tensor in live if not _room_for(tensor))
    return Needs(
        mapped_bytes=sum(map(_room_for, live)),
        other_bytes=sum(map(_size_of, (*pickled, *unusual))),
    )


class _Mapping(mmap.mmap):
    """Memory that CUDA may have pinned, and must let go of before it is unmapped."""

    _pinned: tuple[int, torch.device] | None = None

    def pin(self, address: int, gpu: torch.device) -> None:
        # Some drivers limit what may be pinned. The copies then block, and still work.
        if _call_cuda(gpu, "cudaHostRegister", address, len(self), _PORTABLE):
            self._pinned, self._pid = (address, gpu), os.getpid()

    def __del__(self) -> None:
        if self._pinned is not None and self._pid == os.getpid() and not sys.is_finalizing():
            with contextlib.suppress(RuntimeError):  # no thread starts once the interpreter is ending
                _call_cuda(self._pinned[1], "cudaHostUnregister", self._pinned[0])


def _call_cuda(gpu: torch.device, name: str, *arguments: int) -> bool:
    """Whether it worked. In a thread of its own, since CUDA would report a failure at the next kernel."""

    def call() -> bool:
        runtime: Any = torch.cuda.cudart()
        with torch.cuda.device(gpu):
            return int(getattr(runtime, name)(*arguments)) == 0

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def _own_states(snapshot: Snapshot) -> dict[tuple[str, str], object]:
    sections = {"own": snapshot.own, "extras": snapshot.extras}
    return {(section, name): state for section, of in sections.items() for name, state in of.items()}


def _stageable(snapshot: Snapshot) -> _Stageable:
    """The rank's own states that are copied into the buffer, which is several times quicker than pickling.

    They are modules and optimizers only. Other state may keep growing, and the buffer would have to as well.
    """
    states = _own_states(snapshot)
    keys = [("extras", "differing"), *(("own", name) for name in sorted(snapshot.own_with_weights))]
    return {key: tensors for key in keys if (tensors := _separate_tensors(states[key]))}


def _separate_tensors(state: object) -> list[torch.Tensor]:
    """Its tensors, if a copy of each is a faithful copy of the state. Otherwise none."""
    tensors = [leaf for leaf in tree_leaves(state) if not isinstance(leaf, _SCALARS)]
    are_plain = all(
        type(each) is torch.Tensor
        and _room_for(each)
        and not (each.requires_grad or each.is_meta or vars(each))
        and each.untyped_storage().nbytes() == each.nbytes
        for each in tensors
    )
    return tensors if are_plain and len({each.data_ptr() for each in tensors}) == len(tensors) else []


def _live_tensors(snapshot: Snapshot, stageable: _Stageable) -> dict[Hashable, torch.Tensor]:
    buffers = (((name, key), each) for name, of in snapshot.buffers.items() for key, each in of.items())
    staged = (((*key, at), each) for key, tensors in stageable.items() for at, each in enumerate(tensors))
    return dict([*snapshot.tensors.items(), *buffers, *staged])


def _forms(tensors: dict[Hashable, torch.Tensor]) -> list[object]:
    return [(key, each.shape, each.dtype, _room_for(each) and each.stride()) for key, each in tensors.items()]


def _address(tensor: torch.Tensor) -> Hashable:
    """The same for a parameter and its entry in a `state_dict()`. None if it is more than its bytes."""
    if not _room_for(tensor):
        return None
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _size_of(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)


def _room_for(tensor: torch.Tensor) -> int:
    """The bytes that a tensor takes in the buffer. 0 for one that is more than its bytes."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT if is_plain and tensor.layout == torch.strided else 0
