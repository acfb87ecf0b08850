import signal

import pytest

from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.protocol.rank_messages import Exited, Failed, Finished
from dist_runtime.worker.failures import describe_failure

RESET = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4711")


def test_an_echo_that_arrives_first_is_not_the_cause():
    state = AttemptState(world_size=2)
    state.hear(0, "a", Failed(describe_failure(RESET, 0)))
    state.hear(0, "a", Exited(1))
    assert not state.is_over
    state.hear(1, "b", Exited(-signal.SIGSEGV))
    assert state.is_over
    assert state.cause.headline == "rank 1 on b was killed by SIGSEGV"


def test_the_first_real_failure_is_the_cause():
    state = AttemptState(world_size=3)
    state.hear(2, "b", Failed(describe_failure(ValueError("first"), 2)))
    state.hear(1, "a", Failed(describe_failure(ValueError("second"), 1)))
    assert state.cause.what == "raised ValueError: first"


def test_a_crash_after_the_result_does_not_lose_it():
    state = AttemptState(world_size=1)
    state.hear(0, "a", Finished())
    state.hear(0, "a", Exited(-signal.SIGABRT))
    assert state.is_complete
    assert state.cause is None
    assert state.secondary_failures == "rank 0 on a was killed by SIGABRT after its task had finished"


def test_a_rank_that_returned_early_is_named():
    state = AttemptState(world_size=3)
    state.hear(1, "a", Finished())
    state.hear(0, "a", Failed(describe_failure(RESET, 0)))
    assert (
        state.secondary_failures
        == "(rank 1 had already returned, and left the others waiting; we ended rank 2)"
    )


@pytest.mark.parametrize(
    ("error", "blamed"),
    [(ValueError("bug"), "a"), (RESET, "b"), (RuntimeError("NCCL error: ncclSystemError"), "b")],
)
def test_a_lost_node_explains_all_but_the_apps_own_exception(error, blamed):
    state = AttemptState(world_size=2)
    state.hear(0, "a", Failed(describe_failure(error, 0)))
    state.lose("b", "fell silent")
    assert state.cause.host == blamed


@pytest.mark.parametrize(
    ("exited", "kind", "words"),
    [
        (Exited(-signal.SIGKILL), "kill", "was killed by SIGKILL"),
        (Exited(-signal.SIGKILL, ran_out_of_memory=True), "memory", "likely for running out of memory"),
        (Exited(-signal.SIGABRT, "Current thread 0x1", was_idle=True), "fault", "SIGABRT"),
        (Exited(-signal.SIGABRT, "Thread 0x1", was_idle=True), "hang", "SIGABRT"),
    ],
)
def test_kinds_of_death(exited, kind, words):
    state = AttemptState(world_size=1)
    state.hear(0, "a", exited)
    assert state.cause.kind == kind
    assert words in state.cause.what
