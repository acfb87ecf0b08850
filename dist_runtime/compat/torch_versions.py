"""Where the releases of torch from 2.4 on differ for us."""

import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

__all__ = ["PrefixStore", "clone", "dtensor", "pci_address", "switch_flight_recorder_on"]

if TYPE_CHECKING or torch.__version__ >= "2.5":
    from torch.distributed import tensor as dtensor
else:
    from torch.distributed import _tensor as dtensor


class PrefixStore(dist.PrefixStore):
    """A PrefixStore that tells its prefix, which `clone` needs before torch 2.8."""

    def __init__(self, prefix: str, store: dist.Store) -> None:
        super().__init__(prefix, store)
        self.prefix = prefix


def clone(store: dist.Store) -> dist.Store:
    """The same store over a connection of its own.

    Before torch 2.8 only an outermost `PrefixStore` of ours is kept, and the prefixes below it are dropped.
    """
    if hasattr(store, "clone"):
        copy: dist.Store = store.clone()
        return copy
    server = getattr(store, "_underlying_non_prefix_store", store)
    if not isinstance(server, dist.TCPStore):
        return store  # the others have no connection that a waiting thread could block
    client = dist.TCPStore(server.host, server.port, None, False, server.timeout)  # type: ignore[attr-defined]
    return PrefixStore(store.prefix, client) if isinstance(store, PrefixStore) else client


def switch_flight_recorder_on() -> None:
    """Switch NCCL's flight recorder on. From torch 2.8 on that is the default."""
    if torch.__version__ < "2.8":
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")
        os.environ.setdefault("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", os.environ["TORCH_FR_DUMP_TEMP_FILE"])


def pci_address(device: int) -> str | None:
    """A GPU's address as sysfs spells it. torch tells it from 2.8 on."""
    found: Any = torch.cuda.get_device_properties(device)
    if not hasattr(found, "pci_bus_id"):
        return None
    return f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"
