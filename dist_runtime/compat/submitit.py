"""Keeps `submitit.helpers.TorchDistributedEnvironment().export()` working in a rank.

submitit takes a SLURM task for a rank, guesses a port, and refuses to export what is already set.
"""

import functools
import os
from typing import Any

from dist_runtime.compat import guards, internals
from dist_runtime.protocol.devices import narrowed
from dist_runtime.record.plan import Layout


def adapt_export(layout: Layout, helpers: Any) -> None:
    """Patch the module `submitit.helpers` to describe the launcher's ranks."""
    if not guards.check(internals.SUBMITIT_EXPORT):
        return
    helpers.TorchDistributedEnvironment.__init__ = _read_environment
    helpers.TorchDistributedEnvironment.export = functools.partialmethod(_export, layout)


def _read_environment(self: Any) -> None:
    self.master_addr = os.environ["MASTER_ADDR"]
    for name in ("master_port", "rank", "world_size", "local_rank", "local_world_size"):
        setattr(self, name, int(os.environ[name.upper()]))


def _export(self: Any, layout: Layout, set_cuda_visible_devices: bool = True, overwrite: bool = False) -> Any:
    if set_cuda_visible_devices and layout.gpus_per_rank:
        import torch

        # The caller goes on to use cuda:0, and expects it to be its own.
        is_rocm = torch.version.hip is not None
        os.environ.update(narrowed(os.environ, layout, self.local_rank, is_rocm=is_rocm))
    return self
