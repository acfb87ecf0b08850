"""From every rank's stack to the one that the others are waiting for. It does no I/O."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dist_runtime.node.leader import waits
from dist_runtime.protocol.node_messages import Stack
from dist_runtime.protocol.rank_messages import Collectives
from dist_runtime.record.status import Failure
from dist_runtime.system.words import count_of, first_few

Frame = tuple[str, int, str]

_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|/dist_runtime/|^<")
_WAITS = re.compile(r"/torch/(distributed|autograd|nn/parallel)/|/dist_runtime/rank/")
_MOST_PHRASES = 3


@dataclass(frozen=True)
class _Group:
    stacks: list[Stack]
    frames: tuple[Frame, ...]  # of the main thread, the innermost first
    pending: str = ""  # the collective that they have begun, and that has not completed
    missed: str = ""  # the collective in which others wait for them

    @property
    def is_waiting(self) -> bool:
        return not self.stacks[0].was_stopped and bool(self.pending or (self._looks_idle and not self.missed))

    @property
    def _looks_idle(self) -> bool:
        outside = (frame for frame in self.frames if not frame[0].endswith("/threading.py"))
        return bool(_WAITS.search(next(outside, ("",))[0]))

    @property
    def oddness(self) -> tuple[object, ...]:
        """A sort key. The group with the lowest is the likeliest to hold up the rest."""
        is_mute = self.stacks[0].was_stopped or not self.frames
        fewest_steps = min(stack.beats for stack in self.stacks)
        return not is_mute, self.is_waiting, not self.missed, len(self.stacks), fewest_steps

    def doing(self, *, plural: bool) -> str:
        verb = "are" if plural else "is"
        if not self.frames:
            return f"{verb} stopped" if self.stacks[0].was_stopped else "gave no stack"
        if self.is_waiting:
            named = (name for file, _, name in self.frames if not (name[0] == "_" or "threading" in file))
            operation = next(named, self.frames[0][2]) if self._looks_idle else self.pending
            return f"wait{'' if plural else 's'} in {operation}"
        file, line, name = next(
            (each for each in self.frames if not _LIBRARY.search(each[0])), self.frames[0]
        )
        return f"{verb} {'stopped ' * self.stacks[0].was_stopped}in {name}, {os.path.basename(file)}:{line}"


def odd_one_out(stacks: list[Stack], quiet: Mapping[int, Collectives] = {}) -> Failure:
    """The rank that holds up the others, as a failure with its stack.

    It reads like "rank 5 on node02 is in load_batch, data.py:41; 7 ranks wait in all_reduce".
    """
    odd, *others = _grouped(stacks, quiet)
    first = min(odd.stacks, key=lambda stack: (stack.beats, stack.rank))
    what = odd.doing(plural=False)
    if len(odd.stacks) > 1:
        what += f", like {name_ranks(stack.rank for stack in odd.stacks if stack is not first)}"
    if odd.missed:
        what += f", and has not joined {odd.missed}"
    for group in others[:_MOST_PHRASES]:
        count = len(group.stacks)
        what += f"; {count_of(count, 'rank')} {group.doing(plural=count > 1)}"
    return Failure(first.host, what, "hang", first.rank, traceback=_as_traceback(odd.frames))


def full_report(stacks: list[Stack], quiet: Mapping[int, Collectives] = {}) -> str:
    """The text of a stacks file: the headline, and then each distinct stack with its ranks."""
    parts = [odd_one_out(stacks, quiet).headline]
    for group in _grouped(stacks, quiet):
        first, hosts = group.stacks[0], ", ".join(dict.fromkeys(stack.host for stack in group.stacks))
        parts.append(f"== {name_ranks(stack.rank for stack in group.stacks)} on {hosts}\n{first.text}")
    return "\n\n".join(parts) + "\n"


def of_exception(failure: Failure) -> Stack:
    """The stack of a rank that gave up waiting, and is gone."""
    frames = reversed(failure.exception.frames) if failure.exception else []
    text = "\n".join(f'  File "{file}", line {line} in {name}' for file, line, name in frames)
    return Stack(failure.rank or 0, failure.host, text or failure.traceback, failure.step or 0)


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in brief, as in "ranks 0-2, 5"."""
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][-1] == rank - 1:
            spans[-1][1:] = [rank]
        else:
            spans.append([rank])
    text = first_few(("-".join(map(str, span)) for span in spans), 8)
    return f"rank {text}" if text.isdecimal() else f"ranks {text}"


def _grouped(stacks: list[Stack], quiet: Mapping[int, Collectives]) -> list[_Group]:
    found = waits.find(quiet, quiet.keys(), len(stacks))
    missed = {rank: wait.operation for wait in found for rank in wait.absent}
    groups: dict[object, _Group] = {}
    for stack in sorted(stacks, key=lambda stack: stack.rank):
        frames = _main_thread(stack.text)
        pending = waits.pending_operation(quiet.get(stack.rank, Collectives()))
        group = _Group([], frames, pending, missed.get(stack.rank, ""))
        groups.setdefault((frames, stack.was_stopped, pending, group.missed), group).stacks.append(stack)
    return sorted(groups.values(), key=lambda group: group.oddness)


def _main_thread(text: str) -> tuple[Frame, ...]:
    """The main thread's frames, down to the task function. faulthandler lists that thread last."""
    frames = [
        (file, int(line), name) for file, line, name in _FRAME.findall(text.split("most recent call")[-1])
    ]
    ours = (
        depth for depth, frame in enumerate(frames) if frame[0].endswith("dist_runtime/worker/run_task.py")
    )
    return tuple(frames[: next(ours, len(frames)) or None])


def _as_traceback(frames: tuple[Frame, ...]) -> str:
    return "".join(f'  File "{file}", line {line}, in {name}\n' for file, line, name in reversed(frames))
