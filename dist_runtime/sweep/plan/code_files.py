"""Which files in the app's folders are its code and configs."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from dist_runtime.record.plan import Code
from dist_runtime.system import git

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


def walk(code: Code, sweep_dir: Path) -> Iterator[Path]:
    """The files to freeze, and the links to folders through which some are reached. A path may come twice."""
    walks = [_files(Path(root), sweep_dir) for root in code.roots]
    walks += [_configs(Path(folder), sweep_dir) for folder in code.config_dirs]
    entered = set(map(Path, code.roots))
    for path in itertools.chain.from_iterable(walks):
        yield path
        if path.is_dir() and (target := path.resolve()) not in entered:
            entered.add(target)
            walks += _behind_link(target, sweep_dir)


def _configs(top: Path, sweep_dir: Path) -> Iterator[Path]:
    """The configs below a folder, also those that git ignores: leaving one out would change the run."""
    folders, enters_links = [top], _is_for_configs_alone(top)
    for folder in folders:
        for path in _files(folder, sweep_dir, for_configs=True):
            if path.is_dir():
                if enters_links and path.resolve() not in folders:
                    folders.append(path.resolve())
                yield path
            elif path.suffix in _YAML:
                yield path


def _files(root: Path, sweep_dir: Path, for_configs: bool = False) -> Iterator[Path]:
    """Files, and links to folders of code.

    Level by level, so that git is asked once for each, and nothing that it ignores is entered.
    """
    has_git = not for_configs and git.top_of(root) is not None
    follows_all = for_configs and _is_for_configs_alone(root)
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
                if not for_configs and ".git" in names and git.top_of(path) == path:
                    yield from _files(path, sweep_dir)
                else:
                    level.append((path, listed))


def _is_for_configs_alone(folder: Path) -> bool:
    """Whether a folder on Hydra's search path has no scripts. If it has, its links may lead to data."""
    return not any(each.name.endswith(".py") and each.name != "__init__.py" for each in _entries(folder))


def _behind_link(target: Path, sweep_dir: Path) -> list[Iterator[Path]]:
    """The walks for a linked folder: all of it, or else only its packages and configs."""
    if _has_source(target):
        return [_files(target, sweep_dir)]
    return [
        _configs_near(target),
        *(iter([each]) if each.is_symlink() else _files(each, sweep_dir) for each in _packages_in(target)),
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
    ignored = git.ignored(root, (entry.path for entry in entries))
    return [entry for entry in entries if entry.path not in ignored]


def _may_be_code(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith("."):
        return False
    suffix = os.path.splitext(entry.name)[1]
    if not os.path.isfile(entry):
        return entry.name not in ("node_modules", "site-packages")
    return suffix in _SOURCE or (suffix in _CONFIG and entry.stat().st_size < _SMALL)


def _is_followed(link: Path, for_configs: bool, follows_all: bool) -> bool:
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
