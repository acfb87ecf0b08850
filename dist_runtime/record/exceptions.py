"""An exception as JSON, and back.

A pickled exception loses its traceback and often fails to load. This form always loads, in any process.
"""

import contextlib
import sys
import traceback
from types import TracebackType
from typing import Any

from msgspec import Struct

MAX_MESSAGE = 2_000
MAX_FRAMES = 60
MAX_CHAIN = 4


class RemoteException(Struct, frozen=True):
    """An exception's class, message, frames and chain."""

    module: str
    name: str
    message: str
    arguments: list[str | int | float | bool | None]
    frames: list[tuple[str, int, str]]
    cause: "RemoteException | None" = None
    context: "RemoteException | None" = None


def describe(error: BaseException, depth: int = 1) -> RemoteException:
    """An exception as a `RemoteException`, cut to a bounded size."""
    try:
        message = str(error)[:MAX_MESSAGE]
    except Exception:
        message = "<its __str__ failed>"
    plain = all(type(argument) in (str, int, float, bool, type(None)) for argument in error.args)
    frames = [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]

    def follow(link: BaseException | None) -> RemoteException | None:
        return describe(link, depth + 1) if link is not None and depth < MAX_CHAIN else None

    return RemoteException(
        module=str(type(error).__module__),
        name=type(error).__qualname__,
        message=message,
        arguments=list(error.args) if plain and len(repr(error.args)) < MAX_MESSAGE else [message],
        frames=frames[-MAX_FRAMES:],
        cause=follow(error.__cause__),
        context=None if error.__suppress_context__ else follow(error.__context__),
    )


def rebuild(remote: RemoteException) -> Exception:
    """An exception with the same message, traceback and chain, and the same class where we have it."""
    error = _instantiate(remote).with_traceback(_traceback(remote.frames))
    if remote.cause is not None:
        error.__cause__ = rebuild(remote.cause)
    if remote.context is not None:
        error.__context__ = rebuild(remote.context)
    return error


def _instantiate(remote: RemoteException) -> Exception:
    known = getattr(sys.modules.get(remote.module), remote.name, None)
    if not (isinstance(known, type) and issubclass(known, Exception)):
        known = Exception
    members = {"__module__": remote.module, "__qualname__": remote.name, "__str__": lambda _: remote.message}
    # The constructor is skipped, since it need not take `args`. Where the message then comes out
    # differently, a subclass supplies it.
    with contextlib.suppress(Exception):
        error = known.__new__(known, *remote.arguments)
        if known.__qualname__ == remote.name and str(error) == remote.message:
            return error
    with contextlib.suppress(Exception):
        subclass: type[Exception] = type(remote.name, (known,), members)
        return subclass.__new__(subclass, *remote.arguments)
    stand_in: type[Exception] = type(remote.name, (Exception,), members)
    return stand_in(remote.message)


def _traceback(frames: list[tuple[str, int, str]]) -> TracebackType | None:
    import tblib

    link: dict[str, Any] | None = None
    for filename, line, function in reversed(frames):
        frame = {"f_globals": {}, "f_code": {"co_filename": filename, "co_name": function}, "f_lineno": line}
        link = {"tb_frame": frame, "tb_lineno": line, "tb_next": link}
    return tblib.Traceback.from_dict(link).as_traceback() if link else None
