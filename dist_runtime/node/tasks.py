"""Background tasks whose exceptions end the supervisor. asyncio would only log one, as it is collected."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")

_FROM_A_TASK = "dist_runtime_task"


def spawn(work: Awaitable[T]) -> asyncio.Future[T]:
    """Start a task. If it raises, so does `run_guarded`."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(_pass_on_exception)
    return task


async def run_guarded(work: Awaitable[T]) -> T:
    """Await `work`, unless a spawned task raises first."""
    loop, main = asyncio.get_running_loop(), asyncio.ensure_future(work)
    crashed: asyncio.Future[T] = loop.create_future()

    def handle(_: object, details: dict[str, Any]) -> None:
        if _FROM_A_TASK in details and not crashed.done():
            crashed.set_exception(details["exception"])
        # asyncio logs a reset connection again when it is collected, long after we have dealt with it.
        elif not isinstance(details.get("exception"), ConnectionError):
            loop.default_exception_handler(details)

    loop.set_exception_handler(handle)
    await asyncio.wait([main, crashed], return_when=asyncio.FIRST_COMPLETED)
    main.cancel()
    return crashed.result() if crashed.done() else main.result()


def _pass_on_exception(task: asyncio.Future[Any]) -> None:
    if not task.cancelled() and (error := task.exception()) is not None:
        details = {"message": "A background task failed", "exception": error, _FROM_A_TASK: task}
        task.get_loop().call_exception_handler(details)
