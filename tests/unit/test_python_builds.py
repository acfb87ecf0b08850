"""The Pythons of conda and uv are built on an old C library, and lack some of the standard library."""

import importlib
import re

from support import ROOT

# Absent from those builds, or with the old headers' value, whatever this Python has.
AVOIDED = {
    "os.memfd_create",
    "os.pidfd_open",
    "os.copy_file_range",
    "signal.pidfd_send_signal",
    "socket.SOMAXCONN",
}
USE = re.compile(r"(?<![\w.])(?:os|signal|socket|select|fcntl|resource|mmap|time|errno)\.\w+")


def test_the_source_uses_only_what_every_build_has():
    sources = [path.read_text() for path in (ROOT / "dist_runtime").rglob("*.py")]
    used = {name for source in sources for name in USE.findall(re.sub("# .*", "", source))}
    assert "os.fork" in used
    assert used & AVOIDED == set()
    parts = (name.split(".") for name in used)
    assert [name for module, name in parts if not hasattr(importlib.import_module(module), name)] == []
