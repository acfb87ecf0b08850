"""The stop agreement, with threads for ranks and a barrier for their collective."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from dist_runtime.rank.agreement import Agreement, UnequalCalls


def play(world_size, rank_loop, patience_s=60):
    store = dist.HashStore()
    agreements = [Agreement(store, rank, world_size, patience_s) for rank in range(world_size)]

    def run(rank):
        try:
            return rank_loop(rank, agreements[rank])
        finally:
            agreements[rank].close()

    pool = ThreadPoolExecutor(world_size)
    try:
        return [
            future.exception(100) or future.result()
            for future in [pool.submit(run, n) for n in range(world_size)]
        ]
    finally:
        pool.shutdown(wait=False)


def notify(agreement):
    agreement.want_stop()
    agreement.propose()


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 300, 100)], ids=str)
def test_no_split_and_no_deadlock(seeds):
    stops = saved = 0
    for seed in seeds:
        histories, wishes, notice_step = random_run(seed)
        assert all(history == histories[0] for history in histories), (seed, histories)
        saves, stopped_at = histories[0]
        assert stopped_at is None or stopped_at >= notice_step, seed
        assert len(saves) <= len(wishes), seed
        assert all(wish <= save for wish, save in zip(wishes, saves, strict=False)), seed
        stops, saved = stops + (stopped_at is not None), saved + len(saves)
    # Two runs in three go on until they are stopped, and most of those are asked to save on the way.
    assert stops > len(seeds) / 2
    assert saved > len(seeds) / 4


def random_run(seed):
    chance = random.Random(seed)
    world_size = chance.randint(1, 6)
    collective, collective_every = threading.Barrier(world_size), chance.choice([1, 1, 3, 10])
    notice_step = chance.randint(1, 12)
    notices = {chance.randrange(world_size): notice_step + extra for extra in (chance.randint(0, 3), 0)}
    steps = chance.choice([None, None, notice_step + chance.randint(0, 2)])
    longest_pause_s = [chance.choice([0, 0.0005, 0.003]) for _ in range(world_size)]
    wishes = []  # the steps at which rank 0 asked for a save

    def rank_loop(rank, agreement):
        own, saves, step = random.Random(f"{seed} {rank}"), [], 0
        while step != steps:
            step += 1
            if notices.get(rank) == step:
                # From a signal handler, or from the supervisor while the rank is anywhere at all.
                own.choice(
                    [agreement.want_stop, threading.Timer(own.random() / 500, notify, [agreement]).start]
                )()
            if rank == 0 and own.random() < 0.15:
                wishes.append(step)
                agreement.want_save()
            time.sleep(own.random() * longest_pause_s[rank])
            if step % collective_every == 0:
                collective.wait(100)
            agreement.boundary()
            if agreement.must_stop:
                return saves, step
            if agreement.must_save:
                agreement.must_save = False
                saves.append(step)
        return saves, None

    return play(world_size, rank_loop), wishes, notice_step


def test_without_a_notice_a_boundary_does_not_touch_the_store():
    store = dist.HashStore()
    agreement = Agreement(store, 0, 2)
    for _ in range(1000):
        agreement.boundary()
    assert store.num_keys() == 0
    agreement.close()


def test_ranks_that_call_unequally_often_get_an_explanation():
    collective = threading.Barrier(2)

    def rank_loop(rank, agreement):
        try:
            for step in range(1000):
                collective.wait(100)
                if step == 20:
                    agreement.want_stop()
                for _ in range(2 - rank):
                    agreement.boundary()
        finally:
            collective.abort()

    error, _ = play(2, rank_loop, patience_s=0.2)
    assert isinstance(error, UnequalCalls)
    assert "rank 1 had made" in str(error)
    assert "Every rank must call it equally often" in str(error)


def test_one_rank_in_a_long_evaluation_only_delays_the_stop():
    collective, gave_up = threading.Barrier(2), threading.Event()

    def rank_loop(rank, agreement):
        while not agreement.must_stop:
            if rank == 1 and agreement.calls == 1:
                gave_up.set()
            collective.wait(100)
            if rank == 0:
                gave_up.wait(100)
            elif agreement.calls == 0:
                agreement.want_stop()
            agreement.boundary()
        return agreement.calls

    first, second = play(2, rank_loop, patience_s=1)
    assert first == second > 1


def test_ranks_that_run_ahead_of_a_long_evaluation_raise_nothing():
    """NCCL's collectives do not block the host."""
    far_ahead = threading.Event()

    def rank_loop(rank, agreement):
        if rank == 0:
            far_ahead.wait(100)
        else:
            agreement.want_stop()
        while not agreement.must_stop:
            agreement.boundary()
            if agreement.calls == 3:
                far_ahead.set()
        return agreement.calls

    first, second = play(2, rank_loop, patience_s=0.5)
    assert first == second > 3
