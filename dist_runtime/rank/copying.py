"""Copying a data set: check that it fits, then copy several files at once, and say how far it is."""

import concurrent.futures
import errno
import logging
import os
import shutil
import socket
import stat
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

log = logging.getLogger(__name__)

REPORT_EVERY_S = 10

_THREADS = 8  # a shared file system answers slowly, but answers many at once
_CHUNK = 8 * 2**20


@dataclass
class _Listing:
    """What there is to copy, by paths below the source. The source itself is the empty path."""

    folders: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    broken_links: list[str] = field(default_factory=list)


def copy(source: Path, target: Path, disk: Path) -> None:
    """Copy a file or folder, if it fits on `disk`.

    Links are followed: they would lead back to the shared file system, or nowhere.
    """
    started, listing = time.monotonic(), _Listing()
    _list(str(source), "", listing, frozenset())
    _check_room(source, disk, listing)
    for name in listing.folders:
        os.mkdir(f"{target}{name}")
    for name in listing.broken_links:
        os.symlink(os.readlink(f"{source}{name}"), f"{target}{name}")
    total = sum(listing.sizes.values())
    for done in _Copier(source, target, listing).run():
        log.info("Staging %s: %d%% of %s", source, 100 * done // max(total, 1), _size(total))
    elapsed_s = time.monotonic() - started
    log.info("Staged %s: %s in %d files, in %.1f s", source, _size(total), len(listing.sizes), elapsed_s)


def _list(source: str, name: str, listing: _Listing, above: frozenset[tuple[int, int]]) -> None:
    try:
        found = os.stat(source + name)
    except FileNotFoundError:
        if not os.path.islink(source + name):
            raise
        listing.broken_links.append(name)
        return
    identity = found.st_dev, found.st_ino
    if stat.S_ISREG(found.st_mode):
        listing.sizes[name] = found.st_size
    elif identity in above or not stat.S_ISDIR(found.st_mode):
        what = "a link to a folder above itself" if identity in above else "neither a file nor a folder"
        raise OSError(f"{source}{name} cannot be staged: it is {what}. Move it out, or stage a part.")
    else:
        listing.folders.append(name)
        for child in os.listdir(source + name):
            _list(source, f"{name}/{child}", listing, above | {identity})


def _check_room(source: Path, folder: Path, listing: _Listing) -> None:
    disk = os.statvfs(folder)
    blocks = len(listing.folders) + sum(-(-size // disk.f_frsize) for size in listing.sizes.values())
    entries = len(listing.folders) + len(listing.sizes)
    # A file system that sets no limit reports totals of 0.
    if disk.f_blocks and blocks > disk.f_bavail:
        needed, free = (_size(count * disk.f_frsize) for count in (blocks, disk.f_bavail))
    elif disk.f_files and entries > disk.f_favail:
        needed, free = (f"{count:,} inodes" for count in (entries, disk.f_favail))
    else:
        return
    raise OSError(
        errno.ENOSPC,
        f"Staging {source} needs {needed}, but {folder} on {socket.gethostname()} has {free} "
        "free. Pass stage() a directory on a larger disk, or ask SLURM for one "
        "(+hydra.launcher.additional_parameters.tmp=SIZE)",
    )


class _Copier:
    def __init__(self, source: Path, target: Path, listing: _Listing) -> None:
        self._source, self._target, self._left = source, target, list(listing.sizes)[::-1]
        self._done = [0] * _THREADS
        self._is_over = threading.Event()

    def run(self) -> Iterator[int]:
        """Yields the bytes done, now and then."""
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
            working = {pool.submit(self._work, number) for number in range(_THREADS)}
            try:
                while working:
                    ended, working = concurrent.futures.wait(
                        working, REPORT_EVERY_S, concurrent.futures.FIRST_EXCEPTION
                    )
                    for each in ended:
                        each.result()
                    if working:
                        yield sum(self._done)
            finally:
                self._is_over.set()

    def _work(self, number: int) -> None:
        while not self._is_over.is_set():
            try:
                name = self._left.pop()
            except IndexError:
                return
            with open(f"{self._source}{name}", "rb") as source, open(f"{self._target}{name}", "wb") as target:
                while not self._is_over.is_set() and (data := source.read(_CHUNK)):
                    self._done[number] += target.write(data)
            shutil.copystat(f"{self._source}{name}", f"{self._target}{name}")


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
