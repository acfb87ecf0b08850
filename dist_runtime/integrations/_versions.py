"""The oldest releases of the frameworks that the callbacks work with."""

from types import ModuleType

from packaging.version import Version

from dist_runtime.errors import StartupError

_OLDEST = {"lightning": "2.4", "pytorch_lightning": "2.4", "transformers": "4.46"}


def require_one_of(*frameworks: ModuleType) -> None:
    """Raises StartupError unless one of them is new enough."""
    if any(
        Version(each.__version__).release >= Version(_OLDEST[each.__name__]).release for each in frameworks
    ):
        return
    name, found = frameworks[0].__name__, frameworks[0].__version__
    raise StartupError(
        f"ResumeCallback needs {name} {_OLDEST[name]} or later, but this is {found}. "
        f"Upgrade it (pip install '{name}>={_OLDEST[name]}'), or save and resume by yourself with "
        "dist_runtime.should_stop()."
    )
