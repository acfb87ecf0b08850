"""Checks that a part of another package is as we know it, before we replace it or rely on it."""

import importlib
import inspect
import logging
import operator
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import wrapt

from dist_runtime.errors import StartupError

log = logging.getLogger(__name__)

_LIGHTNING = "2.4 to 2.6, and from 1.9 without the callback"
TESTED_VERSIONS = {
    "Python": "3.10 to 3.13",
    "hydra": "1.3 and 1.4",
    "omegaconf": "2.3 and 2.4",
    "torch": "2.4 to 2.14",
    "submitit": "1.5",
    "lightning": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "lightning_fabric": _LIGHTNING,
    "torchmetrics": "1",
    "transformers": "4.46 to 5",
    "accelerate": "1.0 to 1.16",
}


@dataclass(frozen=True)
class Internal:
    """A part of another package that we patch, or use though it is private."""

    module: str
    name: str  # within the module, with dots
    purpose: str
    parameters: tuple[str, ...] = ()  # those that we pass or expect, if it is a function
    is_optional: bool = False  # without it we lose only `purpose`, and no result

    @property
    def package(self) -> str:
        top = self.module.partition(".")[0]
        return "Python" if top in sys.stdlib_module_names else top

    def in_package(self, old: str, new: str) -> "Internal":
        """The same part of a package that is published under two names."""
        return replace(self, module=self.module.replace(old, new, 1))

    def problem(self) -> str:
        """What is wrong with it in the installed version, if anything. This imports its module."""
        try:
            found = operator.attrgetter(self.name)(importlib.import_module(self.module))
        except (ImportError, AttributeError):
            return self._explain("has no")
        if self.parameters and not set(self.parameters) <= inspect.signature(found).parameters.keys():
            return self._explain("has changed the arguments of")
        return ""

    def _explain(self, what: str) -> str:
        found = getattr(sys.modules.get(self.package), "__version__", "of unknown version")
        version = platform.python_version() if self.package == "Python" else found
        return (
            f"{self.package} {version} {what} {self.module}.{self.name}, which hydra-dist-launcher needs for "
            f"{self.purpose}. It is tested with {self.package} {TESTED_VERSIONS[self.package]}. "
            "Install one of those, or upgrade hydra-dist-launcher."
        )


def check(*internals: Internal) -> bool:
    """Whether all are as we know them.

    Raises:
        StartupError: One is not, and we cannot do without it.
    """
    problems = [(internal, problem) for internal in internals if (problem := internal.problem())]
    for internal, problem in problems:
        if not internal.is_optional:
            raise StartupError(problem)
        log.warning("%s Going on without it.", problem)
    return not problems


def wrap_on_import(internal: Internal, wrapper: Callable[..., Any]) -> None:
    """Wrap a function once its module is imported. `wrapper` takes it, the instance, args and kwargs."""

    def wrap(module: object) -> None:
        if check(internal):
            wrapt.wrap_function_wrapper(module, internal.name, wrapper)

    wrapt.register_post_import_hook(wrap, internal.module)
