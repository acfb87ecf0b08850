"""Warnings that a run's result is at risk. They go on the run's record, where the user sees each one once."""

import logging
import os

from dist_runtime.protocol.rank_messages import Warned
from dist_runtime.rank import link

log = logging.getLogger(__name__)

_told: set[str] = set()


def warn(text: str) -> None:
    """Tell the user a cause and its cure. Any rank may call it, from any thread.

    Repeats are recognised by their text, so it should hold nothing that differs by rank or attempt.
    """
    if text in _told:
        return
    _told.add(text)
    if supervisor := link.current():
        supervisor.send(Warned(text))
    else:
        log.warning("%s", text)


os.register_at_fork(after_in_child=_told.clear)
