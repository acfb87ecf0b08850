"""Wrapping a function of a package that the app may import later, in whichever version it has."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


def wrap_on_import(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original, the instance, args and kwargs. A version without `name` is left alone."""

    def wrap(imported: ModuleType) -> None:
        try:
            operator.attrgetter(name)(imported)
        except AttributeError:
            return
        wrapt.wrap_function_wrapper(imported, name, wrapper)

    wrapt.register_post_import_hook(wrap, module)
