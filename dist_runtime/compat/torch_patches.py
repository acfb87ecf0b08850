"""What we need of torch that has no public way."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from dist_runtime.compat import guards, internals


def check_torch() -> None:
    """Check the parts that we use from threads and children, which could not report on them."""
    guards.check(internals.WORKER_LOOP, internals.GROUPS, internals.SEQUENCE_NUMBER)


def replace_store_creation(create_store: Callable[..., dist.Store]) -> None:
    """Have `init_process_group()` get its store from this function."""
    guards.check(internals.CREATE_STORE)
    vars(sys.modules[internals.CREATE_STORE.module])[internals.CREATE_STORE.name] = create_store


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
