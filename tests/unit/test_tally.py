import signal

from dist_runtime.node.tally import Tally
from dist_runtime.rank.messages import Exited, Failed, Finished
from dist_runtime.rank.outcome import describe_failure

RESET = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4711")


def test_an_echo_that_arrives_first_is_not_the_cause():
    tally = Tally(world_size=2)
    tally.hear(0, "a", Failed(describe_failure(RESET, 0)))
    tally.hear(0, "a", Exited(1))
    assert not tally.is_over
    tally.hear(1, "b", Exited(-signal.SIGSEGV))
    assert tally.is_over
    assert tally.cause.headline == "rank 1 on b was killed by SIGSEGV"


def test_the_first_real_failure_is_the_cause():
    tally = Tally(world_size=3)
    tally.hear(2, "b", Failed(describe_failure(ValueError("first"), 2)))
    tally.hear(1, "a", Failed(describe_failure(ValueError("second"), 1)))
    assert tally.cause.what == "raised ValueError: first"


def test_a_crash_after_the_result_does_not_lose_it():
    tally = Tally(world_size=1)
    tally.hear(0, "a", Finished())
    tally.hear(0, "a", Exited(-signal.SIGABRT))
    assert tally.is_complete
    assert tally.cause is None
