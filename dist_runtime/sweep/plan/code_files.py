"""Which files are the app's code and configs."""

import contextlib
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dist_runtime
from dist_runtime.compat.frozen_code import folder_of_package
from dist_runtime.record.plan import Code, Replay, Sweep

# Without git, these are code. The second kind may as well be data, and counts only while it is small.
_YAML = (".yaml", ".yml")
_SOURCE = {".py", ".pyi", *_YAML}
_CONFIG = {".toml", ".cfg", ".ini", ".json", ".sh"}
_SMALL = 100_000
_CROWDED = 500
# How far to look behind a link that has no source files of its own, since it may lead to a data set.
_MOST_SUBFOLDERS = 50
_CONFIG_LEVELS = 3
# A folder that holds one of these is an earlier output or an environment.
_NOT_CODE_IF_IT_HOLDS = {".hydra", ".dist", ".submitit", "pyvenv.cfg", "conda-meta"}
_NEVER = {".git", ".env", "__pycache__", *_NOT_CODE_IF_IT_HOLDS}


def find_code(sweep: Sweep, config_sources: list[Any]) -> Code:
    """The app's project, and the user's other folders that imports and configs come from."""
    ours = Path(dist_runtime.__file__).resolve().parents[1]
    places = [folder_of_package(each.path) if each.schema == "pkg" else each.path for each in config_sources]
    searched = list(filter(_is_the_users, (Path(place).resolve() for place in places if place)))
    others = [*(Path(entry).resolve() for entry in (*sys.path, *_editable_packages())), *searched]
    roots = [path for path in others if _is_the_users(path) and path != ours]
    if isinstance(sweep.app, Replay) and not _is_installed(home := Path(sweep.app.import_root).resolve()):
        roots.insert(0, git_top(home) or home)
    return Code(list(dict.fromkeys(map(str, roots))), list(map(str, searched)))


def git_top(folder: Path) -> Path | None:
    """The top of the repository that the folder is in, unless git ignores the folder."""
    top = git(folder, "rev-parse", "--show-toplevel")
    if top is None or git(folder, "check-ignore", "--quiet", ".") is not None:
        return None
    return Path(top.removesuffix("\n"))


def git(folder: Path, *arguments: str, given: str = "") -> str | None:
    """Run git in a folder. Returns what it prints, or None if it fails or is not installed."""
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments], input=os.fsencode(given), capture_output=True
        )
    except OSError:
        return None
    return os.fsdecode(done.stdout) if done.returncode == 0 else None


def config_files(folder: Path, sweep_dir: Path) -> Iterator[Path]:
    """The configs below a folder, also those that git ignores: leaving one out would change the run."""
    found = code_files(folder, sweep_dir, for_configs=True)
    return (path for path in found if path.suffix in _YAML or path.is_dir())


def code_files(root: Path, sweep_dir: Path, for_configs: bool = False) -> Iterator[Path]:
    """Files, and links to folders of code.

    Level by level, so that git is asked once for each, and nothing that it ignores is entered.
    """
    has_git = not for_configs and git_top(root) is not None
    follows_all = for_configs and is_for_configs_alone(root)
    level = [(root, _entries(root))]
    while level:
        entries = [entry for _, listed in level for entry in listed if entry.name not in _NEVER]
        level = []
        for entry in _unignored(root, entries) if has_git else filter(_may_be_code, entries):
            path = Path(entry.path)
            if os.path.isfile(entry) or (entry.is_symlink() and _is_followed(path, for_configs, follows_all)):
                yield path
            elif entry.is_dir(follow_symlinks=False) and path != sweep_dir:
                listed = _entries(path)
                names = {each.name for each in listed}
                if _is_not_code(listed) or (not has_git and _is_data(names)):
                    continue
                if not for_configs and ".git" in names and git_top(path) == path:
                    yield from code_files(path, sweep_dir)
                else:
                    level.append((path, listed))


def is_for_configs_alone(folder: Path) -> bool:
    """Whether a folder on Hydra's search path has no scripts. If it has, its links may lead to data."""
    return not any(each.name.endswith(".py") and each.name != "__init__.py" for each in _entries(folder))


def behind_link(target: Path, sweep_dir: Path) -> list[Iterator[Path]]:
    """The walks for a linked folder: all of it, or else only its packages and configs."""
    if _has_source(target):
        return [code_files(target, sweep_dir)]
    return [
        _configs_near(target),
        *(
            iter([each]) if each.is_symlink() else code_files(each, sweep_dir)
            for each in _packages_in(target)
        ),
    ]


def _has_source(folder: Path) -> bool:
    """Whether it has source files of its own, and so is code as a whole."""
    entries = _entries(folder)
    return not _is_not_code(entries) and any(os.path.splitext(each.name)[1] in _SOURCE for each in entries)


def _packages_in(folder: Path) -> list[Path]:
    return [each for each in _glance(folder)[1] if os.path.exists(each / "__init__.py")]


def _configs_near(folder: Path, levels: int = _CONFIG_LEVELS) -> Iterator[Path]:
    """The YAML files in the first levels of a folder."""
    entries, subfolders = _glance(folder)
    yield from (Path(each.path) for each in entries if each.name.endswith(_YAML) and os.path.isfile(each))
    for subfolder in subfolders if levels > 1 else []:
        yield from _configs_near(subfolder, levels - 1)


def _glance(folder: Path) -> tuple[list[os.DirEntry[str]], list[Path]]:
    """Its entries and subfolders, unless they look like data or outputs."""
    entries = _entries(folder, most=_CROWDED + 1)
    if len(entries) > _CROWDED or _is_not_code(entries):
        return [], []
    subfolders = [Path(each.path) for each in entries if os.path.isdir(each) and _may_be_code(each)]
    subfolders = [each for each in subfolders if not folder.resolve().is_relative_to(each.resolve())]
    return entries, subfolders if len(subfolders) <= _MOST_SUBFOLDERS else []


def _entries(folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(itertools.islice(entries, most))
    except OSError:
        return []


def _unignored(root: Path, entries: list[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
    # With a leading "./", git does not take a name that begins with a colon for a pattern.
    named = {f"./{os.path.relpath(entry.path, root)}": entry for entry in entries}
    ignored = set((git(root, "check-ignore", "--stdin", "-z", given="\0".join(named)) or "").split("\0"))
    return [entry for name, entry in named.items() if name not in ignored]


def _may_be_code(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith("."):
        return False
    suffix = os.path.splitext(entry.name)[1]
    if not os.path.isfile(entry):
        return entry.name not in ("node_modules", "site-packages")
    return suffix in _SOURCE or (suffix in _CONFIG and entry.stat().st_size < _SMALL)


def _is_followed(link: Path, for_configs: bool, follows_all: bool = False) -> bool:
    if not os.path.isdir(link) or link.parent.is_relative_to(link.resolve()):
        return False
    if follows_all:
        return not _is_not_code(_entries(link))
    return _has_source(link) or bool(_packages_in(link)) or (for_configs and any(_configs_near(link)))


def _is_not_code(entries: list[os.DirEntry[str]]) -> bool:
    """Whether these are the entries of an earlier output or of an environment."""
    return any(entry.name in _NOT_CODE_IF_IT_HOLDS or _is_sweepers_file(entry) for entry in entries)


def _is_sweepers_file(entry: os.DirEntry[str]) -> bool:
    """Whether it is the config that Hydra leaves in a sweep's folder. An app's own may have that name too."""
    with contextlib.suppress(OSError):
        return entry.name == "multirun.yaml" and b"config_sources:" in Path(entry.path).read_bytes()
    return False


def _is_data(names: set[str]) -> bool:
    return len(names) > _CROWDED and not any(os.path.splitext(name)[1] in _SOURCE for name in names)


def _editable_packages() -> list[str]:
    """The folders of the editable installs that setuptools maps in an import hook, and not in sys.path."""
    finders = (module for name, module in list(sys.modules.items()) if name.startswith("__editable__"))
    paths = (Path(path) for finder in finders for path in getattr(finder, "MAPPING", {}).values())
    return [str(path if path.is_dir() else path.parent) for path in paths]


def _is_installed(path: Path) -> bool:
    prefixes = (Path(prefix, "lib").resolve() for prefix in (sys.prefix, sys.base_prefix))
    return any(map(path.is_relative_to, prefixes)) or bool(
        {"site-packages", "dist-packages"} & set(path.parts)
    )


def _is_the_users(path: Path) -> bool:
    """Whether a folder holds the user's own code, and not a site's module or a `pip install --target`."""
    is_theirs = path.is_dir() and os.access(path, os.W_OK)
    return is_theirs and not _is_installed(path) and not any(path.glob("*.dist-info"))
