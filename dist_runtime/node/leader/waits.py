"""Who waits for whom, from the collectives that each rank says it has joined. It does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dist_runtime.protocol.rank_messages import Collectives, GroupProgress


@dataclass(frozen=True)
class Wait:
    """An operation that cannot complete until the absent ranks join it."""

    operation: str
    waiting: list[int]
    absent: list[int]


def find(quiet: Mapping[int, Collectives], suspects: Collection[int], world_size: int) -> list[Wait]:
    """The waits for any of `suspects`, which must all be in `quiet`."""
    by_group: dict[str, dict[int, GroupProgress]] = defaultdict(dict)
    for rank in sorted(quiet):
        for key, group in quiet[rank].groups.items():
            by_group[key][rank] = group
    found = [_in_group(members, suspects, world_size) for members in by_group.values()]
    for rank in sorted(quiet):
        # A peer with an operation of its own under way may be serving this very one.
        found += [
            Wait(operation, [rank], [peer])
            for peer, operation in quiet[rank].awaited
            if peer in suspects and not pending_operation(quiet[peer])
        ]
    return [wait for wait in found if wait is not None]


def pending_operation(collectives: Collectives) -> str:
    """What a rank has begun and cannot finish alone, if anything."""
    pending = [group.pending for group in collectives.groups.values()]
    return next(filter(None, [*(operation for _, operation in collectives.awaited), *pending]), "")


def _in_group(members: dict[int, GroupProgress], suspects: Collection[int], world_size: int) -> Wait | None:
    # A rank may have forgotten one of NCCL's groups, so there its silence says nothing.
    is_everyones = any(group.is_ours and group.size == world_size for group in members.values())
    joined = {
        rank: members[rank].joined if rank in members else 0
        for rank in sorted(suspects)
        if rank in members or is_everyones
    }
    if not joined:
        return None
    least = min(joined.values())
    waiting = [rank for rank, group in members.items() if group.pending and group.joined > least]
    absent = [rank for rank, count in joined.items() if count == least]
    return Wait(members[waiting[0]].pending, waiting, absent) if waiting else None
