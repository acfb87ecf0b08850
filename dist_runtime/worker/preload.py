"""What the fork server imports before it forks, and what it must not."""

import contextlib
import gc
import importlib
import importlib.resources
import os
import random
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from dist_runtime.compat import cpython, frozen_code, hydra_plugins, lightning, omegaconf_copies
from dist_runtime.errors import StartupError
from dist_runtime.protocol.placement import RANK_VARIABLES
from dist_runtime.record.plan import Code
from dist_runtime.worker import fast_exit

# Optimizers import torch._dynamo on first use, which takes half as long again as torch.
_ALWAYS = (
    "torch",
    "torch._dynamo",
    "dist_runtime.rank.checkpoint.checkpointer",
    "dist_runtime.compat.hydra_config",
    "dist_runtime.compat.hydra_callbacks",
    "dist_runtime.rank.checkpoint.loading",
)
_GPU_DRIVERS = {"/dev/nvidia-uvm", "/dev/kfd"}


class Unsafe(Exception):
    """A rank that is forked from this process would be broken by what a module has done to it."""

    def __init__(self, module: str, deed: str) -> None:
        super().__init__(f"Not preloading {module}: importing it {deed}. Each rank imports it by itself.")
        self.module = module


def import_torch(import_root: str | None, code: Code) -> None:
    """Import what every rank needs. `import_modules` must follow."""
    gc.disable()
    for name in _ALWAYS:
        importlib.import_module(name)
    _warm_up_parsers()
    omegaconf_copies.speed_up()
    cpython.skip_finalizers_at_exit("torch.library")  # they take its operators apart, one by one
    fast_exit.note_what_is_loaded()
    frozen_code.import_from(code)
    if import_root is None or not os.path.exists(f"{import_root}/hydra_plugins"):
        hydra_plugins.scan()


def import_modules(modules: list[str], import_root: str | None) -> None:
    """Import the user's choice of modules.

    Raises Unsafe for one that would break a forked rank. After a StartupError it may be called again.
    """
    importlib.invalidate_caches()
    path = sys.path.copy()
    sys.path[:0] = filter(None, [import_root])
    try:
        for name in modules:
            _import_checked(name)
        fast_exit.note_installed_libraries()
    finally:
        sys.path[:] = [entry for entry in sys.path if entry != import_root or entry in path]
    gc.freeze()  # a collection in a rank would touch these objects, and so copy their pages
    gc.enable()


def _warm_up_parsers() -> None:
    """Run Hydra's parsers once.

    ANTLR builds its tables as it parses, which would be a fifth of each rank's start.
    """
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from omegaconf import OmegaConf

    OverridesParser.create().parse_overrides(
        ["hydra/b=c_d", "a.b_c=10", '+a=[1.5e-3,"b"]', "a=b/c", "a=true"]
    )
    OmegaConf.create(["${oc.decode:${oc.env:A_B,60}}", "${oc.env:A_B,${a.b}}"])  # like those in our config
    for group in ("help", "hydra_help", "job_logging", "output"):
        path = importlib.resources.files("hydra") / f"conf/hydra/{group}/default.yaml"
        OmegaConf.select(OmegaConf.create([path.read_text()]), "0", throw_on_resolution_failure=False)


def _import_checked(name: str) -> None:
    error, before = None, set(sys.modules)
    seeds = _seeds(after_a_draw=True)
    with _rank_variables_read() as read:
        try:
            importlib.import_module(name)
        except Exception as raised:
            error = raised
    if frozen := sorted(read):  # every rank would believe that it is the same one
        raise Unsafe(name, f"reads {frozen[0]}")
    if error is not None:
        _forget_half_imported(before)
        raise StartupError(
            f"cannot import {name} ({error!r}). Install it, or take it out of hydra.launcher.preload."
        )
    if _seeds() != seeds:  # a forked rank's generators are seeded afresh
        raise Unsafe(name, "seeds a random generator, or draws much from it")
    if _has_started_cuda():
        raise Unsafe(name, "starts CUDA, which does not survive a fork")


def _seeds(after_a_draw: bool = False) -> list[object]:
    """What seeding changes in the global generators. After a first draw, the next few hundred do not."""
    import numpy as np
    import torch

    if after_a_draw:
        random.random(), np.random.random()
    return [
        torch.initial_seed(),
        random.getstate()[1][0],
        np.random.get_state(legacy=False)["state"]["key"][0],
    ]


def _forget_half_imported(before: set[str]) -> None:
    """Drop the new submodules of packages that failed. A second import would not bind them to the package."""
    for name in sorted(sys.modules.keys() - before):
        if (package := name.rpartition(".")[0]) and package not in sys.modules:
            del sys.modules[name]


@contextlib.contextmanager
def _rank_variables_read() -> Iterator[set[str]]:
    """Collects those that are read, except by the modules whose rank is renewed after the fork."""
    read: set[str] = set()
    plain = type(os.environ)

    def note(environ: object, name: str) -> object:
        if name in RANK_VARIABLES and _reader() not in lightning.RANK_KEEPERS:
            read.add(name)
        return plain.__getitem__(os.environ, name)

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": note})
    try:
        yield read
    finally:
        os.environ.__class__ = plain


def _reader() -> str:
    """The module that is reading a variable."""
    names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(name for name in names if name not in (__name__, "os", "collections.abc", "_collections_abc"))


def _has_started_cuda() -> bool:
    import torch

    # Even `torch.cuda.is_available()` starts the driver, which only its open device file shows.
    open_files = {os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()}
    return torch.cuda.is_initialized() or bool(open_files & _GPU_DRIVERS)
