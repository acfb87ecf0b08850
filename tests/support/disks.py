"""A small disk that a test can fill or lock. Mount it before a lab goes up."""

import contextlib
import os
import subprocess


@contextlib.contextmanager
def small_disk(path):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@contextlib.contextmanager
def full(folder):
    subprocess.run(["dd", "if=/dev/zero", f"of={folder}/filler", "bs=4k"], capture_output=True)
    try:
        yield
    finally:
        (folder / "filler").unlink()


@contextlib.contextmanager
def unwritable(folder):
    subprocess.run(["chattr", "-R", "+i", folder], capture_output=True)  # it complains of symbolic links
    try:
        assert not os.access(folder, os.W_OK), "chattr has no effect on this kernel's tmpfs"
        yield
    finally:
        subprocess.run(["chattr", "-R", "-i", folder], capture_output=True)
