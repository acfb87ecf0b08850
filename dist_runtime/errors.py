"""One exception class per way that a caller reacts."""

import os


class UsageError(Exception):
    """The request cannot work as it stands. The message gives the cause and the cure."""


class StartupError(RuntimeError):
    """A run cannot start as it is set up."""


class RendezvousError(StartupError):
    """The processes of a run could not find each other. Another try may work."""


class ObjectiveError(StartupError):
    """A trial has ended without the value that its search judges by."""


class Interrupted(SystemExit):
    """The run has saved its state and is leaving, to go on in a later attempt.

    It passes `except Exception`. Where no supervisor catches it, the process exits with status 75.
    """

    def __init__(self, code: int = os.EX_TEMPFAIL) -> None:
        super().__init__(code)


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or restored. Those that were committed before are untouched."""

    may_pass = False  # the disk refuses to write, and has not done so for long


class PeerCheckpointError(CheckpointError):
    """Another rank could not save or restore, and has the cause."""
