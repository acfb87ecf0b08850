"""Typed JSON files that are either whole or absent."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import TypeVar

import msgspec

from dist_runtime.system import disk

T = TypeVar("T")


class DamagedRecord(RuntimeError):
    """A file exists but does not hold what it should."""


class NewerFormat(DamagedRecord):
    """A later version wrote it."""

    CURE = "Upgrade hydra-dist-launcher."


def encode(value: object) -> bytes:
    """A value as JSON."""
    # Unlike msgspec's encoder, json takes the lone surrogates that stand for a path's non-UTF-8 bytes.
    return json.dumps(msgspec.to_builtins(value)).encode()


def decode(data: bytes, kind: type[T]) -> T:
    """Raises ValueError unless `data` is JSON of that kind."""
    try:
        return msgspec.convert(json.loads(data), kind)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from error


def write_bytes(path: Path, data: bytes, *, mode: int = 0o666, exclusive: bool = False) -> None:
    """Write a file and rename it into place.

    With `exclusive`, all writers but the first get FileExistsError.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            _link(draft, path)
        else:
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _link(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:  # BeeGFS and FUSE mounts may have no hard links
        path.touch(exist_ok=False)
        draft.replace(path)


def write(path: Path, value: object, *, mode: int = 0o666, exclusive: bool = False) -> None:
    """`write_bytes` for a value as JSON."""
    write_bytes(path, encode(value), mode=mode, exclusive=exclusive)


def read_versioned(path: Path, kind: type[T], newest: int) -> T:
    """`read` for a file with a `format`. Raises NewerFormat if that is above `newest`."""
    try:
        fields = decode(read_bytes(path), dict)
        if isinstance(found := fields.get("format"), int) and found > newest:
            raise NewerFormat(
                f"{path} has format {found}, and this version reads up to {newest}. {NewerFormat.CURE}"
            )
        return msgspec.convert(fields, kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise DamagedRecord(f"{path} is damaged: {error}") from error


def read(path: Path, kind: type[T]) -> T:
    """Read a JSON file as this kind. Raises DamagedRecord if it holds anything else."""
    try:
        return decode(read_bytes(path), kind)
    except ValueError as error:
        raise DamagedRecord(f"{path} is damaged: {error}") from error


def read_if_present(path: Path, kind: type[T]) -> T | None:
    """`read`, or None if there is no such file."""
    try:
        return read(path, kind)
    except FileNotFoundError:
        return None


def read_bytes(path: Path) -> bytes:
    """Read a file that another machine may have just written."""
    _refresh(path.parent)
    return disk.reread(path.read_bytes)


def read_tail(path: Path, most_bytes: int, start: int = 0) -> bytes:
    """The end of a log, from `start` on at the earliest. Empty if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(start, os.fstat(file.fileno()).st_size - most_bytes))
        return file.read()
    return b""


def names_in(folder: Path) -> list[str]:
    """The names in a folder that another machine may have just made or filled. Empty if it is missing."""
    _refresh(folder.parent)
    try:
        return disk.reread(lambda: os.listdir(folder))
    except FileNotFoundError:
        return []


def _refresh(folder: Path) -> None:
    """Open a folder, as NFS remembers until then which names it lacked. So does the one above it."""
    for each in (folder, folder.parent, folder):
        with contextlib.suppress(OSError):
            os.close(os.open(each, os.O_RDONLY | os.O_DIRECTORY))
            if each == folder:
                return
