"""A checkpoint's manifest, and the check of its files against it.

Only a file that is missing, short or wrong is damage. Any other error says nothing about the checkpoint.
"""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from dist_runtime.errors import CheckpointError
from dist_runtime.system import disk, files

FORMAT = 1
MANIFEST = "manifest.json"


class Manifest(Struct, frozen=True):
    """What a committed checkpoint holds. Earlier releases wrote none of the fields that have a default."""

    format: int
    step: int
    world_size: int
    alike: list[str]  # the per-rank entries that were the same on every rank
    sizes: dict[str, int]
    checksums: dict[str, int] = {}  # CRC-32
    is_finite: bool = True  # no weight is NaN or infinite
    run: str | None = None  # the folder of the run that saved it


class Damaged(Exception):
    """A file of this checkpoint is missing, short or wrong. An older checkpoint may be whole."""


def read_manifest(checkpoint: Path) -> Manifest:
    """Read a checkpoint's manifest. Raises Damaged if it is missing or garbled."""
    try:
        return files.read_versioned(checkpoint / MANIFEST, Manifest, FORMAT)
    except files.NewerFormat as error:
        raise CheckpointError(str(error)) from None
    except (FileNotFoundError, files.DamagedRecord) as error:
        raise Damaged(str(error)) from None


def check(checkpoint: Path, rank: int = 0, world_size: int = 1) -> None:
    """Raise Damaged unless this rank's share of the files is as the manifest says."""
    manifest = read_manifest(checkpoint)
    for name in sorted(manifest.sizes, key=lambda name: (manifest.sizes[name], name))[rank::world_size]:
        _check_file(checkpoint, name, manifest)


def checksums(folder: Path, paths: Iterable[Path]) -> dict[str, int]:
    """The checksums of these files, by their names within the folder."""
    return {str(path.relative_to(folder)): _checksum(path) for path in paths}


def size(path: Path) -> int:
    """A file's size, also if another node has just written it."""
    # Opened, because NFS answers a plain stat from its cache.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_size


def _check_file(checkpoint: Path, name: str, manifest: Manifest) -> None:
    path = checkpoint / name
    try:
        if (found := disk.reread(lambda: size(path))) != manifest.sizes[name]:
            raise Damaged(f"{name} has {found} of its {manifest.sizes[name]} bytes")
        if name in manifest.checksums and disk.reread(lambda: _checksum(path)) != manifest.checksums[name]:
            raise Damaged(f"{name} fails its checksum")
    except FileNotFoundError:
        raise Damaged(f"{name} is missing") from None


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total
