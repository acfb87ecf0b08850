"""Keeps `submitit.helpers.TorchDistributedEnvironment().export()` working in a rank.

submitit takes a SLURM task for a rank, guesses a port, and refuses to export what is already set.
"""

import os
from typing import Any

from dist_runtime.rank import link
from dist_runtime.rank.devices import narrowed


def adapt_export(helpers: Any) -> None:
    helpers.TorchDistributedEnvironment.__init__ = _read_environment
    helpers.TorchDistributedEnvironment.export = _export


def _read_environment(self: Any) -> None:
    self.master_addr = os.environ["MASTER_ADDR"]
    for name in ("master_port", "rank", "world_size", "local_rank", "local_world_size"):
        setattr(self, name, int(os.environ[name.upper()]))


def _export(self: Any, set_cuda_visible_devices: bool = True, overwrite: bool = False) -> Any:
    supervisor = link.current()
    if set_cuda_visible_devices and supervisor and supervisor.assignment.layout.gpus_per_rank:
        import torch

        # The caller goes on to use cuda:0, and expects it to be its own.
        layout, is_rocm = supervisor.assignment.layout, torch.version.hip is not None
        os.environ.update(narrowed(os.environ, layout, self.local_rank, is_rocm=is_rocm))
    return self
