from dist_runtime.node.leader.stacks import full_report, name_ranks, odd_one_out
from dist_runtime.node.leader.watchdog import Watchdog
from dist_runtime.protocol.node_messages import Heartbeat, Stack


def stack(rank, *frames, beats=7, **more):
    lines = "".join(f'  File "{file}", line {line} in {name}\n' for file, line, name in frames)
    other = 'Thread 0x2 (most recent call first):\n  File "other.py", line 1 in run\n\n'
    return Stack(
        rank, f"node0{rank // 4 + 1}", f"{other}Thread 0x1 (most recent call first):\n{lines}", beats, **more
    )


WAITING = [
    ("/env/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce"),
    ("/app/train.py", 20, "main"),
]
LOADING = [("/env/lib/python3.11/gzip.py", 3, "read"), ("/app/data.py", 41, "load_batch")]


def test_the_odd_one_out_is_named():
    stacks = [stack(rank, *(LOADING if rank == 5 else WAITING)) for rank in range(8)]
    assert (
        odd_one_out(stacks).headline
        == "rank 5 on node02 is in load_batch, data.py:41; 7 ranks wait in all_reduce"
    )
    assert "== ranks 0-4, 6-7 on node01, node02\n" in full_report(stacks)


def test_those_who_wait_are_not_blamed_even_if_they_are_fewer():
    stacks = [stack(0, *WAITING), stack(1, *LOADING), stack(2, *LOADING, beats=6)]
    assert odd_one_out(stacks).headline.startswith(
        "rank 2 on node01 is in load_batch, data.py:41, like rank 1;"
    )


def test_a_stopped_rank_is_blamed_wherever_it_stands():
    stacks = [stack(0, *LOADING), stack(1, *WAITING, was_stopped=True), stack(2, *WAITING)]
    assert odd_one_out(stacks).headline.startswith("rank 1 on node01 is stopped in main, train.py:20")


def test_many_ranks_are_named_briefly():
    assert name_ranks(range(8192)) == "ranks 0-8191"
    assert name_ranks(range(0, 8192, 2)).endswith("14, ...")


def alarms(watchdog, seconds, *beats):
    return [alarm for _ in range(seconds) if (alarm := watchdog.tick(1, beats))]


def test_by_default_silence_earns_one_warning_and_never_a_kill():
    watchdog = Watchdog(None)
    assert alarms(watchdog, 100_000, Heartbeat(0)) == []
    assert alarms(watchdog, 2_000, Heartbeat(1)) == ["warn"]
    assert alarms(watchdog, 5_000, Heartbeat(2)) == []  # it has seen that this run pauses for long
    assert alarms(watchdog, 100_000, Heartbeat(3)) == ["warn"]


def test_the_timeout_counts_from_the_first_step_and_not_while_we_are_busy():
    watchdog = Watchdog(10)
    assert alarms(watchdog, 100, Heartbeat(0)) == []
    assert alarms(watchdog, 100, Heartbeat(1), Heartbeat(1, is_busy=True)) == []
    assert alarms(watchdog, 10, Heartbeat(1), Heartbeat(1)) == []
    assert alarms(watchdog, 1, Heartbeat(1), Heartbeat(1)) == ["hang"]


def test_a_stopped_rank_is_neither_starting_nor_saving():
    assert alarms(Watchdog(10), 11, Heartbeat(0, is_busy=True, is_stopped=True)) == ["hang"]


def test_a_save_that_never_ends_is_reported():
    assert alarms(Watchdog(10), 1_000, Heartbeat(1, is_busy=True)) == ["warn"]
