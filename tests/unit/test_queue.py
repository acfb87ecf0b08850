"""Claiming runs from the record, with no server."""

import contextlib
import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from dist_runtime.record.folder import RunRecord, SweepRecord
from dist_runtime.record.plan import Run
from dist_runtime.record.queue import Claimer, Life, LifeRecord, QueueRecord


def make_runs(count):
    return [Run(index, [], "", str(index), {}, []) for index in range(count)]


class Death(Exception):
    pass


@pytest.mark.parametrize("seed", [0, 1])
def test_50_claimers_that_die_at_random_lose_and_double_no_run(tmp_path, monkeypatch, seed):
    queue, runs, own = QueueRecord(SweepRecord(tmp_path), 0, 0), make_runs(300), threading.local()
    dead, done, holders = set(), Counter(), {}

    def may_die():
        if own.dice.random() < own.risk:
            raise Death

    def mortal(method):
        def call(*arguments, **options):
            may_die()
            result = method(*arguments, **options)
            may_die()
            return result

        return call

    for kind, name in ((RunRecord, "claim"), (LifeRecord, "hold"), (LifeRecord, "drop")):
        monkeypatch.setattr(kind, name, mortal(getattr(kind, name)))

    def live(name):
        queue.life(name).write(Life(name, 0, 1, 0))
        claimer = Claimer(queue, runs, name)
        while True:
            claimer.succeed(dead & claimer.others().keys())
            if (run := claimer.claim()) is None:
                return
            before, holders[run.index] = holders.get(run.index), name
            assert before is None or before in dead
            may_die()
            if not done[run.index]:  # as its status would say
                done[run.index] += 1
            claimer.drop(run)

    def job(number, risk=0.02):
        own.dice, own.risk = random.Random(f"{seed} {number}"), risk
        for restarts in range(1000):
            with contextlib.suppress(Death):
                live(f"{number}-{restarts}")
                return
            dead.add(f"{number}-{restarts}")
            if own.dice.random() < 0.3:  # it is not requeued
                return

    with ThreadPoolExecutor(50) as pool:
        list(pool.map(job, range(50)))
    job(50, risk=0)
    assert len(dead) > 20
    assert done == Counter(range(300))
    assert not list(tmp_path.glob(".dist/queues/*/*/holds-*"))


def test_a_claim_takes_few_looks_however_many_runs_are_gone(tmp_path, monkeypatch):
    queue, runs = QueueRecord(SweepRecord(tmp_path), 0, 0), make_runs(10_000)
    for run in runs[:9_990]:
        queue.sweep_record.run(run.index).claim(0, "1-0")
    looks, readlink = [], os.readlink
    monkeypatch.setattr(os, "readlink", lambda path: looks.append(path) or readlink(path))
    claimer = Claimer(queue, runs, "2-0")
    claimer.succeed(["1-0"])
    assert claimer.claim().index == 9_990
    assert len(looks) < 20
    looks.clear()
    assert (claimer.claim().index, len(looks)) == (9_991, 1)


def test_a_life_that_is_taken_for_dead_is_told_so(tmp_path):
    queue, runs = QueueRecord(SweepRecord(tmp_path), 0, 0), make_runs(1)
    assert Claimer(queue, runs, "1-0").claim() == runs[0]
    rival = Claimer(queue, runs, "2-0")
    assert rival.claim() is None
    rival.succeed(["1-0"])
    assert (rival.claim(), queue.life("1-0").is_closed("1-0")) == (runs[0], True)
    assert (Claimer(queue, runs, "1-0").held(), Claimer(queue, runs, "2-0").held()) == ([], runs)
