"""What git says about a folder. Without git, or outside a repository, the answers are empty."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path


def top_of(folder: Path) -> Path | None:
    """The top of the repository that the folder is in, unless git ignores the folder."""
    top = _run(folder, "rev-parse", "--show-toplevel")
    if not top or _run(folder, "check-ignore", "."):
        return None
    return Path(top.removesuffix("\n"))


def commit(top: Path) -> str | None:
    """The commit that is checked out."""
    return _run(top, "rev-parse", "HEAD").strip() or None


def has_changes(top: Path) -> bool:
    """Whether a tracked file differs from the commit."""
    return bool(_run(top, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))


def tracked(top: Path) -> set[Path]:
    """The tracked files, those of submodules too."""
    return {top / name for name in _run(top, "ls-files", "-z", "--recurse-submodules").split("\0") if name}


def ignored(folder: Path, paths: Iterable[str]) -> set[str]:
    """Those of these paths below a folder that git ignores."""
    # With a leading "./", git does not take a name that begins with a colon for a pattern.
    named = {f"./{os.path.relpath(path, folder)}": path for path in paths}
    answer = _run(folder, "check-ignore", "--stdin", "-z", given="\0".join(named))
    return {named[name] for name in named.keys() & answer.split("\0")}


def _run(folder: Path, *arguments: str, given: str = "") -> str:
    command = ["git", "-C", os.fspath(folder), *arguments]
    try:
        done = subprocess.run(command, input=os.fsencode(given), capture_output=True)
    except OSError:
        return ""
    return os.fsdecode(done.stdout) if done.returncode == 0 else ""
