"""One copy of the app's code and configs, which every run and attempt of a plan uses."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.errors import Refusal
from dist_runtime.record.plan import Code
from dist_runtime.sweep import sources

MAX_BYTES = 200 * 10**6
MAX_FILES = 20_000


@dataclass(frozen=True)
class Listing:
    """A snapshot that is known to be within the limits, and is not yet made."""

    code: Code
    sizes: dict[Path, int]

    @property
    def summary(self) -> str:
        frozen = (
            f"{len(self.sizes)} files ({_megabytes(sum(self.sizes.values()))})"
            if self.code.copy
            else "not frozen"
        )
        commit = (
            f", commit {self.code.commit[:10]}{' with changes' * self.code.is_dirty}"
            if self.code.commit
            else ""
        )
        return frozen + commit

    def make(self) -> Code:
        try:
            if self.code.copy and self.sizes:  # a private project stays private in a shared sweep folder
                Path(self.code.copy).mkdir(os.stat(self.code.roots[0]).st_mode | 0o700, parents=True)
            for path in self.sizes:
                twin = Path(f"{self.code.copy}{path}")
                twin.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, twin)
        except OSError as error:
            shutil.rmtree(str(self.code.copy), ignore_errors=True)
            raise Refusal(
                f"The code cannot be copied: {error}. Mend that, or set hydra.launcher.snapshot=false."
            ) from None
        return self.code


def list_code(roots: list[str], sweep_dir: Path, copy: Path | None) -> Listing:
    """With no `copy`, it only notes the commit."""
    sizes: dict[Path, int] = {}
    total = 0
    for path in (
        path for root in roots if copy for path in sources.code_files(Path(root), sweep_dir.resolve())
    ):
        if path not in sizes:
            sizes[path] = path.stat().st_size
            total += sizes[path]
        if total > MAX_BYTES or len(sizes) > MAX_FILES:
            raise _too_large(sizes)
    top = sources.git_top(Path(roots[0])) if roots else None
    commit = top and sources.git(top, "rev-parse", "HEAD")
    is_dirty = top is not None and _is_dirty(top, sizes)
    return Listing(
        Code(roots, str(copy) if copy else None, commit.strip() if commit else None, is_dirty), sizes
    )


def _is_dirty(top: Path, copied: dict[Path, int]) -> bool:
    """Untracked outputs are no change to the code."""
    if sources.git(top, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no"):
        return True
    tracked = {
        top / name for name in (sources.git(top, "ls-files", "-z", "--recurse-submodules") or "").split("\0")
    }
    return any(path.is_relative_to(top) and path not in tracked for path in copied)


def _too_large(sizes: dict[Path, int]) -> Refusal:
    if len(sizes) > MAX_FILES:
        crowded = Counter(path.parent for path in sizes).most_common(5)
        culprits = [f"{folder} ({count:,} files)" for folder, count in crowded]
    else:
        culprits = [f"{path} ({_megabytes(size)})" for path, size in Counter(sizes).most_common(5)]
    return Refusal(
        f"The code is too large to freeze: the limit is {_megabytes(MAX_BYTES)} in {MAX_FILES:,} files. The "
        "largest so far:\n  "
        + "\n  ".join(culprits)
        + "\nPut what is not code into .gitignore (it stays usable), "
        "or set hydra.launcher.snapshot=false."
    )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
