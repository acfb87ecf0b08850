"""What we need of torch that has no public way."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from dist_runtime.compat import guards, internals


def check_torch() -> None:
    """Check the parts that we use from threads and children, which could not report on them."""
    guards.check(internals.WORKER_LOOP, internals.GROUPS, internals.SEQUENCE_NUMBER)


def replace_store_creation(create_store: Callable[..., dist.Store]) -> None:
    """Have `init_process_group()` get its store from this function."""
    guards.check(internals.CREATE_STORE)
    vars(sys.modules[internals.CREATE_STORE.module])[internals.CREATE_STORE.name] = create_store


@functools.cache
def destroy_gloo_without_the_gil() -> None:
    """Keep `destroy_process_group()` from hanging just after a collective, as it can before torch 2.8.

    There a group waits for gloo's threads while it holds the GIL, which one of them needs to free a tensor.
    The backend's own object lets go of the GIL, so we make that the last to be dropped.
    """
    if torch.__version__ >= "2.8" or not guards.check(internals.GROUPS, internals.GET_BACKEND):
        return
    c10d, cpu = dist.distributed_c10d, torch.device("cpu")
    destroy = c10d.destroy_process_group

    @functools.wraps(destroy)
    def destroy_backends_last(*args: Any, **kwargs: Any) -> None:
        backends = [group._get_backend(cpu) for group in c10d._world.pg_map if cpu in group._device_types]
        destroy(*args, **kwargs)
        backends.clear()

    dist.destroy_process_group = c10d.destroy_process_group = destroy_backends_last


def default_store() -> dist.Store:
    """The store of the default process group."""
    guards.check(internals.DEFAULT_STORE)
    return dist.distributed_c10d._get_default_store()


def around_next_iterator(loader: Any, context: Callable[[], AbstractContextManager[object]]) -> None:
    """Have a DataLoader make its next iterator inside this context. Any other loader is left alone."""
    guards.check(internals.GET_ITERATOR)
    make_iterator = getattr(type(loader), "_get_iterator", None)
    if make_iterator is None:
        return

    def once() -> Any:
        del loader._get_iterator
        with context():
            return make_iterator(loader)

    loader._get_iterator = once


def loader_state(loader: Any) -> Any:
    """A loader's `state_dict()`, or what it will start from if it is torchdata's and has yet to start.

    Asking such a one would start it, and so draw a seed at whatever moment a save happens to come.
    """
    attributes = getattr(loader, "__dict__", {})
    if "next_iter_state" in attributes and attributes.get("_iterator", ...) is None:
        return attributes["next_iter_state"]
    return loader.state_dict()
