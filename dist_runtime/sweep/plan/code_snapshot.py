"""One copy of the app's code and configs, which every run and attempt of a plan uses."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.compat.frozen_site import dist_runtime_freezing as freezing
from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Code
from dist_runtime.sweep.plan import code_files
from dist_runtime.system import files, git
from dist_runtime.system.words import count_of

MAX_BYTES = 200 * 10**6
MAX_FILES = 20_000


@dataclass(frozen=True)
class Listing:
    """A snapshot that is known to be within the limits, and is not yet made."""

    code: Code
    sizes: dict[Path, int]
    links: set[Path]

    @property
    def summary(self) -> str:
        text = "not frozen"
        if self.code.copy:
            text = f"{count_of(len(self.sizes), 'file')} ({_megabytes(sum(self.sizes.values()))})"
        if self.code.commit:
            text += f", commit {self.code.commit[:10]}{' with changes' * self.code.is_dirty}"
        return text

    def make(self) -> Code:
        """Copy the files."""
        try:
            if self.code.copy:  # a private project stays private in a shared sweep folder
                mode = os.stat(self.code.roots[0]).st_mode if self.code.roots else 0o777
                Path(self.code.copy).mkdir(mode | 0o700, parents=True)
            for path in self.sizes:
                frozen_copy = Path(f"{self.code.copy}{path}")
                frozen_copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, frozen_copy)
            for link in self.links:
                frozen_copy = Path(f"{self.code.copy}{link}")
                frozen_copy.parent.mkdir(parents=True, exist_ok=True)
                frozen_copy.symlink_to(os.path.relpath(link.resolve(), link.parent))
            if self.code.copy:
                files.write(Path(self.code.copy, freezing.LEFT_OUT), self._left_out())
        except OSError as error:
            shutil.rmtree(str(self.code.copy), ignore_errors=True)
            raise UsageError(
                f"The code cannot be copied: {error}. Mend that, or set hydra.launcher.snapshot=false."
            ) from None
        return self.code

    def _left_out(self) -> list[str]:
        """The modules that lie beside copied ones, and are not copied. A rank tells them from later ones."""
        roots = [Path(root) for root in self.code.roots]
        above = {folder for path in self.sizes for folder in path.parents}
        folders = (str(folder) for folder in above if any(map(folder.is_relative_to, roots)))
        return sorted(
            f"{folder}/{name}"
            for folder in folders
            for name in freezing.modules_in(folder) - freezing.modules_in(f"{self.code.copy}{folder}")
        )


def list_code(found: Code, sweep_dir: Path, copy: Path | None) -> Listing:
    """List the files to copy, and note the commit. With no `copy`, it only notes the commit."""
    sizes: dict[Path, int] = {}
    links: dict[Path, str] = {}
    total = 0
    for path in code_files.walk(found, sweep_dir.resolve()) if copy else []:
        if path.is_dir():
            links[path] = str(path.resolve())
        elif path not in sizes:
            sizes[path] = path.stat().st_size
            total += sizes[path]
        if total > MAX_BYTES or len(sizes) > MAX_FILES:
            raise _too_large(sizes)
    # What one walk has reached through a link that another has kept is copied at the link's target.
    sizes = {path: size for path, size in sizes.items() if links.keys().isdisjoint(path.parents)}
    roots = list(dict.fromkeys([*found.roots, *links.values()]))
    top = git.top_of(Path(roots[0])) if roots else None
    commit, is_dirty = (git.commit(top), _is_dirty(top, sizes)) if top else (None, False)
    code = Code(roots, found.config_dirs, str(copy) if copy else None, commit, is_dirty, len(sizes))
    return Listing(code, sizes, set(links))


def check_whole(code: Code) -> None:
    """Raise UsageError if the frozen copy has lost files.

    Scratch file systems purge old files, and a run would take today's in place of those.
    """
    walked = os.walk(code.copy) if code.copy else []
    found = (names for folder, _, names in walked if folder != code.copy and "/__pycache__" not in folder)
    if sum(map(len, found)) < code.files:
        raise UsageError(
            f"The sweep's copy of the code, {code.copy}, has lost files. Resume with --new-code."
        )


def _is_dirty(top: Path, copied: dict[Path, int]) -> bool:
    """Whether the code differs from the commit. Untracked outputs do not count."""
    return git.has_changes(top) or any(path.is_relative_to(top) for path in copied.keys() - git.tracked(top))


def _too_large(sizes: dict[Path, int]) -> UsageError:
    if len(sizes) > MAX_FILES:
        crowded = Counter(path.parent for path in sizes).most_common(5)
        culprits = [f"{folder} ({count:,} files)" for folder, count in crowded]
    else:
        culprits = [f"{path} ({_megabytes(size)})" for path, size in Counter(sizes).most_common(5)]
    return UsageError(
        f"The code is too large to freeze: the limit is {_megabytes(MAX_BYTES)} in {MAX_FILES:,} files. The "
        "largest so far:\n  "
        + "\n  ".join(culprits)
        + "\nPut what is not code into .gitignore (it stays usable), "
        "or set hydra.launcher.snapshot=false."
    )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.0f} kB"
