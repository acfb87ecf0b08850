"""Who holds up whom, from what the ranks say of their collectives."""

import pytest

from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.stacks import odd_one_out
from dist_runtime.protocol.node_messages import Stack
from dist_runtime.protocol.rank_messages import Collectives, Exited, Finished, GroupProgress, Quiet


def at(joined, pending="", size=3, group="0", **more):
    return Collectives({group: GroupProgress(size, joined, pending)}, **more)


def desertion(*ranks, finished=(1,)):
    state = AttemptState(len(ranks))
    for rank, collectives in enumerate(ranks):
        state.hear(rank, f"node{rank}", Quiet(collectives))
    for rank in finished:
        state.hear(rank, f"node{rank}", Finished())
    return state


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([at(5, "all_reduce"), at(4), at(5, "all_reduce")], "left ranks 0, 2 waiting in all_reduce"),
        ([None, at(4), at(5, "all_reduce")], "left rank 2 waiting in all_reduce"),
        (
            [Collectives({"0": GroupProgress(3, 1, "a save", is_ours=True)}), Collectives(), None],
            "left rank 0 waiting in a save",
        ),
        ([at(5, "all_gather", size=2), at(4, size=2), None], "left rank 0 waiting in all_gather"),
        ([at(4, awaited=[(1, "recv")]), at(4), None], "left rank 0 waiting in recv"),
    ],
    ids=["all wait", "another is busy", "it never began one of ours", "a subgroup", "a message"],
)
def test_a_rank_that_has_returned_and_is_waited_for(ranks, words):
    assert desertion(*ranks).desertion.headline.startswith(
        f"rank 1 on node1 had already returned, and {words}."
    )


@pytest.mark.parametrize(
    "ranks",
    [
        [at(4), at(4), at(4)],
        [at(4), at(5, "all_reduce"), at(5, "all_reduce")],
        [at(5), at(4), at(4)],
        [at(5, "all_reduce", size=2), Collectives(), at(4, size=2)],
        [at(5, "barrier"), Collectives(), None],
        [at(4, awaited=[(1, "recv")]), at(4, awaited=[(0, "send")]), None],
    ],
    ids=[
        "rank 0 evaluates",
        "all wait for rank 0",
        "nothing is pending",
        "not its group",
        "it has forgotten the group",
        "the message is on its way",
    ],
)
def test_a_rank_that_has_returned_and_is_not_waited_for(ranks):
    assert desertion(*ranks).desertion is None


def test_a_rank_that_has_exited_sends_nothing_more():
    state = desertion(at(4, awaited=[(1, "recv")]), at(4, awaited=[(0, "send")]), None)
    state.hear(1, "node1", Exited(0))
    assert state.desertion.rank == 1


def test_a_rank_that_moves_again_no_longer_waits():
    state = desertion(at(5, "all_reduce"), at(4), None)
    state.hear(0, "node0", Quiet(None))
    assert state.desertion is None


def test_a_rank_that_is_stuck_leaving_its_group():
    state = desertion(at(5, "all_reduce"), at(4, is_leaving=True), None, finished=())
    assert state.desertion.what.startswith("is in destroy_process_group(), and left rank 0 waiting")


def stacks(*places):
    return [
        Stack(rank, "a", f'  File "{file}", line 1 in {name}', 7) for rank, (file, name) in enumerate(places)
    ]


ITEM, BACKWARD = ("/app/train.py", "main"), ("/site-packages/torch/autograd/graph.py", "backward")


@pytest.mark.parametrize(
    ("places", "quiet", "headline"),
    [
        ([ITEM] * 3, [at(5, "all_reduce"), at(5, "all_reduce"), at(4)], "rank 2 on a is in main, train.py:1, and has not joined all_reduce; 2 ranks wait in all_reduce"),
        ([ITEM, BACKWARD, BACKWARD], [at(5, "all_reduce"), at(4), at(4)], "rank 1 on a is in backward, graph.py:1, like rank 2, and has not joined all_reduce; 1 rank waits in all_reduce"),
        ([ITEM] * 3, [at(5, "all_reduce"), None, at(5, "all_reduce")], "rank 1 on a is in main, train.py:1; 2 ranks wait in all_reduce"),
    ],
    ids=["on the same line", "where ranks usually wait", "it holds the GIL and says nothing"],
)  # fmt: skip
def test_the_rank_that_has_not_joined_is_named(places, quiet, headline):
    known = {rank: collectives for rank, collectives in enumerate(quiet) if collectives}
    assert odd_one_out(stacks(*places), known).headline == headline


def test_a_rank_that_is_absent_because_it_waits_elsewhere_is_not_the_cause():
    both = Collectives({"a": GroupProgress(2, 4), "b": GroupProgress(2, 9, "all_gather")})
    quiet = {0: at(5, "all_reduce", 2, "a"), 1: both, 2: at(8, "", 2, "b")}
    assert odd_one_out(stacks(ITEM, ITEM, ITEM), quiet).rank == 2
