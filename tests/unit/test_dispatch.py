"""How jobs fill their slots from a shared queue, and what the login node makes of it. SLURM is a stand-in."""

import errno
import os
import signal
import time
from unittest.mock import Mock

import pytest

from dist_runtime.node import aftermath
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.controller import JobController
from dist_runtime.node.leader.dispatcher import Dispatcher
from dist_runtime.protocol.rank_messages import Exited, Finished, Saved, Stopped
from dist_runtime.record import metrics
from dist_runtime.record.folder import RunRecord
from dist_runtime.record.queue import Life
from dist_runtime.record.search import Dimension, Search
from dist_runtime.record.status import Failure, Steps
from dist_runtime.scheduler import backends
from dist_runtime.scheduler.interface import AtLimit, JobView, Peer, Queued
from dist_runtime.sweep.cancel import cancel_runs
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.system import files
from support.jobs import FakeSite, make_queue_context

SEARCH = Search([Dimension("x", "float", 0, 1)], 2, "minimize", "loss", "random", {}, 1, None)


class Job:
    """One life of a job, whose attempts end when the test says."""

    def __init__(self, folder, runs=6, slots=2, **options):
        self.context = make_queue_context(folder, runs=runs, slots=slots, **options)
        self.calls, self.controller = self.context.job.calls, JobController(self.context)
        self.controller.begin()
        self.dispatcher, self.busy = Dispatcher(self.context, self.controller.backlog), {}

    def fill(self):
        """The runs that are under way, by slot."""
        for slot, writer in ({} if self.controller.is_leaving else self.dispatcher.assign(self.busy)).items():
            writer.open_attempt(slot)
            self.busy[slot] = writer
        return {slot: writer.run.index for slot, writer in sorted(self.busy.items())}

    def close(self, slot, event):
        writer, state = self.busy.pop(slot), AttemptState(1)
        event(state)
        self.dispatcher.note_end(slot, writer, is_slot_sound=self.controller.close_attempt(writer, state))

    def end(self, slot, event):
        self.close(slot, event)
        return self.fill()

    def sees(self, **others):
        running = {"is_pending": False, "is_running": True, "is_held": False}
        script, task = self.context.script_file, self.context.job.task
        self.context.job.others = {task.job_id: Peer(task.life, script, **running)} | {
            job_id.removeprefix("j"): Peer(
                f"{job_id[1:]}-0", script, state == "PENDING", state == "RUNNING", False
            )
            for job_id, state in others.items()
        }

    def status(self, index):
        return self.context.sweep_record.run(index).read_status()


def finishes(state):
    state.hear(0, "node0", Finished())


def is_killed(state):
    state.hear(0, "node0", Exited(-signal.SIGKILL))


def stops(state):
    state.signalled(signal.SIGUSR2, "node0")
    state.hear(0, "node0", Saved(5))
    state.hear(0, "node0", Stopped())


def fails(what, kind):
    return lambda state: state.fail(Failure("node0", what, kind, 0))


raises = fails("raised OSError", "exception")


def test_a_free_slot_takes_the_next_run_whichever_job_it_was_meant_for(tmp_path):
    first, second = Job(tmp_path), Job(tmp_path, job_id="7_1")
    assert (first.fill(), second.fill()) == ({0: 0, 1: 2}, {0: 1, 1: 3})
    assert [first.end(1, finishes) for _ in range(3)] == [{0: 0, 1: 4}, {0: 0, 1: 5}, {0: 0}]
    assert (first.end(0, finishes), first.controller.leave(), first.calls) == ({}, 0, [])


def test_crashes_never_move_the_neighbours(tmp_path):
    job = Job(tmp_path)
    job.fill()
    assert [job.end(0, is_killed) for _ in range(4)] == [{0: 0, 1: 1}] * 3 + [{0: 2, 1: 1}]
    assert (job.status(0).state, job.calls) == ("failed", [])


def test_a_notice_requeues_the_job_once_and_its_next_life_goes_on_first_with_those_runs(tmp_path):
    job = Job(tmp_path)
    job.fill()
    assert (job.end(0, stops), job.end(1, stops), job.calls) == ({1: 1}, {}, [])
    assert (job.controller.leave(), job.calls) == (os.EX_TEMPFAIL, [("carry_on", [], False)])
    assert Job(tmp_path, restarts=1).fill() == {0: 0, 1: 1}


@pytest.mark.parametrize(
    ("peers", "taken"),
    [
        ({}, True),
        ({"j7_1": "PENDING"}, True),
        ({"j7_1": "RUNNING"}, False),
        ({"j7_1": "COMPLETING"}, False),
        (None, False),
    ],
    ids=["gone", "requeued", "running", "ending", "no answer"],
)
def test_a_dead_jobs_runs_come_free_only_on_evidence(tmp_path, peers, taken):
    Job(tmp_path, runs=3, job_id="7_1").fill()
    job = Job(tmp_path, runs=3)
    if peers is not None:
        job.sees(**peers)
    assert job.fill() == ({0: 2, 1: 0} if taken else {0: 2})
    if taken:
        assert [each.ended_by for each in job.status(0).attempts] == ["node_failure", None]


def test_pending_jobs_are_cancelled_once_no_run_is_left(tmp_path):
    job = Job(tmp_path, runs=3)
    job.sees(j7_1="PENDING")
    assert (job.fill(), job.end(0, finishes), job.calls) == ({0: 0, 1: 1}, {0: 2, 1: 1}, [])
    assert (job.end(0, finishes), job.calls) == ({1: 1}, [("cancel_pending", ["7_1"])])


def test_no_run_starts_just_before_the_time_limit(tmp_path):
    job = Job(tmp_path, views=[JobView("running", deadline=time.time() + 119)])
    assert (job.fill(), job.end(0, is_killed), job.end(0, finishes)) == ({0: 0, 1: 1}, {0: 0, 1: 1}, {1: 1})
    assert (job.end(1, finishes), job.controller.leave()) == ({}, os.EX_TEMPFAIL)
    assert job.calls == [("carry_on", [], False)]


@pytest.mark.parametrize("kind", ["exception", "gpus"])
def test_out_of_memory_on_a_shared_gpu_gets_one_more_try_with_it_alone(tmp_path, kind):
    job = Job(tmp_path, runs=5, slots=4, per_gpu=2)
    job.fill()
    assert job.end(0, fails("raised CUDA error: out of memory", kind)) == {0: 4, 1: 1, 2: 2, 3: 3}
    assert "lower hydra.launcher.runs_per_gpu" in job.status(0).reason
    assert job.end(1, finishes) == {0: 4, 2: 2, 3: 3}
    assert job.end(3, finishes) == {0: 4, 1: 0, 2: 2}
    assert job.end(0, is_killed) == {0: 4, 1: 0, 2: 2}
    job.end(1, fails("raised CUDA out of memory", "exception"))
    assert (job.status(0).state, job.context.sweep_record.bad_nodes()) == ("failed", [])


def test_out_of_the_jobs_memory_gets_one_more_try_alone(tmp_path):
    job = Job(tmp_path, runs=3)
    job.fill()
    assert job.end(0, fails("was killed", "memory")) == {0: 2, 1: 1}
    assert "raise hydra.launcher.mem_gb, or lower runs_at_once" in job.status(0).reason
    assert (job.end(0, finishes), job.end(1, finishes)) == ({1: 1}, {0: 0})


def test_a_bad_gpu_costs_its_slot_and_then_the_node(tmp_path):
    job, is_broken = Job(tmp_path), fails("has an uncorrectable ECC error", "gpus")
    job.fill()
    assert (job.end(0, is_broken), job.end(1, finishes), job.end(1, is_broken)) == ({1: 1}, {1: 0}, {})
    assert (job.controller.leave(), job.calls) == (os.EX_TEMPFAIL, [("carry_on", ["node0"], False)])


def test_a_killed_supervisor_leaves_every_attempt_closed(tmp_path):
    job = Job(tmp_path)
    job.fill()
    aftermath.close(job.context, "137", "")
    assert [job.status(index).attempts[0].ended_by for index in range(2)] == ["node_failure"] * 2
    assert job.calls == [("carry_on", ["node0"], True)]


def test_a_packed_job_whose_leader_has_raised_is_requeued(tmp_path):
    job, state = Job(tmp_path), AttemptState(1)
    job.fill()
    state.lose("node0", "raised OSError")
    assert JobController(job.context).take_over(state, is_last=False) == os.EX_TEMPFAIL
    assert [call[0] for call in job.calls] == ["carry_on"]


def test_a_run_that_has_waited_for_room_does_not_start_just_before_the_time_limit(tmp_path):
    job = Job(tmp_path, runs=2, views=[JobView("running", deadline=time.time() + 119)] * 3)
    job.fill()
    assert (job.end(0, fails("was killed", "memory")), job.end(1, finishes)) == ({1: 1}, {})
    assert (job.controller.leave(), job.status(0).state) == (os.EX_TEMPFAIL, "pending")


def test_a_life_that_was_taken_for_dead_leaves_its_runs_to_be_found(tmp_path):
    cut_off = Job(tmp_path, runs=2, job_id="7_1")
    cut_off.fill()
    cut_off.context.record.claim_closing(cut_off.context.job.task.life)
    cut_off.end(1, finishes)
    assert cut_off.context.record.held() == [0, 1]


@pytest.mark.parametrize("slots", [1, 2])
def test_a_life_that_was_taken_for_dead_restarts_nothing(tmp_path, slots):
    cut_off = Job(tmp_path, slots=slots, views=[JobView("requeued")] * 3)
    cut_off.fill()
    Job(tmp_path, slots=slots, restarts=1).fill()
    assert 0 not in cut_off.end(0, is_killed)
    assert (cut_off.controller.leave(), cut_off.calls) == (os.EX_TEMPFAIL, [])


def test_a_life_does_not_take_a_later_one_of_its_job_for_dead(tmp_path):
    cut_off = Job(tmp_path, runs=2)
    cut_off.fill()
    later = cut_off.context.queue.life("7_0-1")
    later.write(Life("7_0", 0, 2, time.time(), restarts=1))
    cut_off.end(0, finishes)
    assert not later.is_closed("7_0-1")


def test_runs_that_crash_together_restart_where_their_snapshots_are(tmp_path):
    job = Job(tmp_path)
    job.fill()
    assert job.end(0, finishes) == {0: 2, 1: 1}
    job.close(0, is_killed)
    assert job.end(1, is_killed) == {0: 2, 1: 1}


def test_near_its_time_limit_a_job_comes_back_for_a_dead_jobs_runs(tmp_path):
    Job(tmp_path, runs=4, job_id="7_1").fill()
    job = Job(tmp_path, runs=4, views=[JobView("running", deadline=time.time() + 119)])
    job.fill()
    job.sees()
    assert (job.end(0, finishes), job.end(1, finishes)) == ({1: 3}, {})
    assert (job.controller.leave(), job.calls) == (os.EX_TEMPFAIL, [("carry_on", [], False)])


def test_a_job_comes_back_for_a_run_that_it_claimed_while_the_disk_refused(tmp_path, monkeypatch):
    job = Job(tmp_path, runs=3)
    job.fill()
    with monkeypatch.context() as patch:
        patch.setattr(RunRecord, "sweep_up", Mock(side_effect=OSError(errno.EIO, "I/O error")))
        assert job.end(0, finishes) == {1: 1}
    job.end(1, lambda state: (finishes(state), state.signalled(signal.SIGUSR2, "node0")))
    assert (job.controller.leave(), job.calls) == (os.EX_TEMPFAIL, [("carry_on", [], False)])


@pytest.mark.parametrize(
    ("first", "peers", "last_claimed"),
    [(raises, {"j7_1": "PENDING"}, 9), (finishes, {"j7_1": "RUNNING"}, 19), (raises, {}, 19)],
    ids=["only fails", "has completed one", "is the last job"],
)
def test_a_job_in_which_every_run_fails_leaves_the_others_their_share(tmp_path, first, peers, last_claimed):
    job = Job(tmp_path, runs=20, slots=1)
    job.sees(**peers)
    job.fill()
    job.end(0, first)
    while job.busy:
        job.end(0, raises)
    assert (job.controller.leave(), job.calls) == (1, [])
    assert max(index for index in range(20) if job.status(index)) == last_claimed


def test_a_job_in_which_every_run_fails_leaves_alone_the_runs_of_one_that_is_requeued(tmp_path):
    sound, job = Job(tmp_path, runs=20, slots=1, job_id="7_1"), Job(tmp_path, runs=20, slots=1)
    sound.fill()
    job.fill()
    for _ in range(9):
        job.end(0, raises)
    sound.end(0, stops)
    sound.controller.leave()
    job.sees(j7_1="PENDING")
    assert (job.end(0, raises), job.controller.leave(), job.status(0).state) == ({}, 1, "pending")


def test_two_jobs_in_which_every_run_fails_do_not_leave_the_rest_to_each_other(tmp_path):
    jobs = [Job(tmp_path, runs=30, slots=1, job_id=job_id, share=10) for job_id in ("7_0", "7_1")]
    for job, other in zip(jobs, ("j7_1", "j7_0"), strict=True):
        job.sees(**{other: "RUNNING"})
        job.fill()
        while job.busy:
            job.end(0, raises)
    assert jobs[0].status(29).state == "failed"


def test_a_node_that_is_lost_while_a_trial_stops_early_is_kept_off(tmp_path):
    def stops_early_and_loses_its_node(state):
        state.stopped_early_at = 5
        state.lose("node0", "fell silent")

    job = Job(tmp_path, slots=1)
    job.fill()
    job.end(0, stops_early_and_loses_its_node)
    job.controller.leave()
    assert (job.status(0).state, job.calls) == ("completed", [("carry_on", ["node0"], True)])


def test_a_restarted_trial_that_loses_at_its_last_step_has_still_completed(tmp_path):
    def loses_and_finishes(state):
        state.stopped_early_at = 9
        finishes(state)

    job = Job(tmp_path, search=SEARCH)
    job.fill()
    job.end(0, is_killed)
    job.end(0, loses_and_finishes)
    assert (job.status(0).state, job.status(0).stopped_early) == ("completed", False)


def test_a_halted_search_goes_on_only_with_the_trials_that_it_has_begun(tmp_path):
    job = Job(tmp_path, search=SEARCH)
    job.fill()
    job.context.queue.halt("its first trials failed")
    assert (job.end(0, finishes), job.end(1, stops), job.controller.leave()) == ({1: 1}, {}, os.EX_TEMPFAIL)
    assert Job(tmp_path, search=SEARCH, restarts=1).fill() == {0: 1}


def test_what_a_run_logged_just_before_a_crash_is_on_record_once_it_completes(tmp_path):
    job = Job(tmp_path)
    job.fill()
    writer = job.busy[0]
    files.write(writer.record.metrics_file, {"loss": 9.0})
    history = [metrics.Line(1, {"loss": 9.0}), metrics.Line(2, {"loss": 1.0})]
    files.write_bytes(metrics.history_file(writer.output_dir), metrics.encode(history))
    job.end(0, is_killed)
    job.end(0, finishes)
    assert metrics.read_latest(writer.record.metrics_file) == {"loss": 1.0}


def test_the_aftermath_of_a_life_that_has_ended_touches_no_run(tmp_path):
    job = Job(tmp_path, slots=1)
    job.context.job.next_job = AtLimit("QOSMaxSubmitJobPerUserLimit")
    job.fill()
    job.end(0, stops)
    job.controller.leave()
    other = Job(tmp_path, slots=1, job_id="7_1")
    other.fill()
    other.end(0, finishes)
    aftermath.close(job.context, "1", "")
    assert job.status(0).state == "completed"


def test_a_job_whose_srun_always_fails_ends_with_its_first_run(tmp_path):
    for restarts in range(10):
        context = make_queue_context(tmp_path, runs=6, slots=2, restarts=restarts)
        aftermath.close(context, "1", "srun: error: something new")
        if not context.job.calls:
            break
    assert restarts == 3


def test_a_job_that_cannot_start_is_not_requeued_for_each_run(tmp_path):
    context = make_queue_context(tmp_path, runs=6, slots=2)
    assert (aftermath.close(context, "255", "srun: unrecognized option '--nope'"), context.job.calls) == (
        1,
        [],
    )


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "make_scheduler", lambda is_local: FakeSite())
    return SweepState(make_queue_context(tmp_path, runs=6, slots=2).sweep_record, is_local=False)


def states(sweep, **queue):
    sweep.scheduler.queue = {
        job_id[1:]: Queued(state, is_over=state not in ("RUNNING", "PENDING"))
        for job_id, state in queue.items()
    }
    return [view.state for view in sweep.look()]


def test_runs_stay_pending_while_any_job_of_their_queue_lives(tmp_path, sweep):
    Job(tmp_path).fill()
    assert states(sweep, j7_0="RUNNING", j7_1="CANCELLED") == ["running"] * 2 + ["pending"] * 4
    assert states(sweep, j7_0="FAILED", j7_1="PENDING") == ["pending"] * 6
    assert states(sweep, j7_0="FAILED", j7_1="CANCELLED") == ["failed"] * 6


def test_a_successor_that_holds_no_run_yet_keeps_the_queue_alive(tmp_path, sweep):
    job = Job(tmp_path, slots=1)
    job.context.job.next_job = "9_0"
    job.fill()
    job.end(0, lambda state: (finishes(state), state.signalled(signal.SIGUSR2, "node0")))
    job.controller.leave()
    assert states(sweep, j9_0="PENDING") == ["completed"] + ["pending"] * 5


def test_with_no_room_for_a_successor_the_queue_is_submitted_again(tmp_path, sweep):
    job = Job(tmp_path, slots=1)
    job.context.job.next_job = AtLimit("QOSMaxSubmitJobPerUserLimit")
    job.fill()
    job.end(0, stops)
    job.controller.leave()
    assert [view.is_unsubmitted for view in sweep.look()] == [True] * 6


def test_cancelling_ends_the_jobs_only_with_the_last_run(tmp_path, sweep):
    Job(tmp_path).fill()
    states(sweep, j7_0="RUNNING", j7_1="PENDING")
    assert (cancel_runs(sweep, range(2, 6)), sweep.scheduler.cancelled) == ([2, 3, 4, 5], [])
    assert (cancel_runs(sweep, range(6)), sweep.scheduler.cancelled) == ([0, 1], ["7_0", "7_1"])


def test_a_cancelled_run_of_a_dead_job_is_cancelled_while_others_go_on(tmp_path, sweep):
    Job(tmp_path).fill()
    sweep.record.run(0).cancel(0)
    assert states(sweep, j7_0="FAILED", j7_1="RUNNING") == ["cancelled"] + ["pending"] * 5


def test_a_record_that_cannot_be_read_for_a_while_is_not_taken_for_a_failure(tmp_path, sweep, monkeypatch):
    job = Job(tmp_path)
    job.fill()
    job.end(0, finishes)
    with monkeypatch.context() as patch:
        patch.setattr(RunRecord, "read_status", Mock(side_effect=OSError(errno.EIO, "I/O error")))
        assert states(sweep)[0] == "pending"
    assert states(sweep)[0] == "completed"


def saves_and_lingers(state):
    state.steps, state.saved_step = Steps(1, 6, 0, 0, 0, 0), 6


@pytest.mark.parametrize(
    ("event", "can_answer", "words"),
    [
        (stops, True, None),
        (lambda state: None, False, None),
        (saves_and_lingers, True, None),
        (is_killed, True, "SIGKILL"),
        (raises, True, "rank 0"),
        (lambda state: None, True, "signal_delay_s"),
    ],
)
def test_a_trial_that_cannot_save_as_it_stops_early_gets_a_warning(tmp_path, event, can_answer, words):
    def loses(state):
        state.stopped_early_at, state.is_listening = 5, can_answer
        event(state)

    job = Job(tmp_path, search=SEARCH)
    job.fill()
    job.end(0, loses)
    assert job.status(0).stopped_early
    assert [words in warning for warning in job.status(0).warnings] == [True] * bool(words)
