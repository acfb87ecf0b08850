import signal
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.restart_policy import bad_nodes, what_ended, what_follows_for_run
from dist_runtime.protocol.rank_messages import Failed, Finished, Stopped
from dist_runtime.record.status import Attempt, Failure, Steps
from dist_runtime.scheduler.interface import JobView
from dist_runtime.scheduler.job_view import parse_view
from dist_runtime.worker.failures import describe_failure


def attempt(ended_by, saved=None, first=1, **more):
    steps = Steps(first, first, 0, 0, 0, 0) if first else None
    return Attempt(0, "1", ["a", "b"], 0, ended_by=ended_by, saved_step=saved, steps=steps, **more)


def crash(kind="kill", step=None, host="a", what="died", can_resume=True, **more):
    return attempt("crash", failure=Failure(host, what, kind, 0, step), can_resume=can_resume, **more)


def follows(*attempts, max_num_timeout=None, max_restarts=None):
    policy = SimpleNamespace(max_num_timeout=max_num_timeout, max_restarts=max_restarts)
    return what_follows_for_run(list(attempts), policy)


def goes_on(*attempts, **policy):
    return follows(*attempts, **policy).state == "pending"


def test_a_timeout_is_requeued_while_the_saved_step_grows():
    growing = [attempt("timeout", saved=step) for step in range(1, 100)]
    assert goes_on(*growing)
    assert "without saving a new step" in follows(*growing, growing[-1]).reason
    assert not goes_on(attempt("timeout"))
    assert goes_on(crash(saved=5), attempt("timeout", first=6))
    assert goes_on(attempt("preemption", saved=5, life="7-0"), attempt("timeout", first=6, life="7-0"))
    assert not goes_on(attempt("preemption", saved=5, life="7-0"), attempt("timeout", first=6, life="7-1"))


def test_an_app_that_reports_nothing_is_told_of_should_stop():
    reason = follows(attempt("timeout", first=None)).reason
    assert "If the app keeps its own checkpoints, call dist_runtime.should_stop(step)" in reason
    assert "without saving" not in reason


def test_errors_that_hydra_wraps_are_shown_and_told_apart():
    from hydra.utils import instantiate

    def crash_of(**config):
        with pytest.raises(Exception, match="Error in call to target") as caught:
            instantiate(config)
        failure = replace(describe_failure(caught.value, 0), step=3)
        return attempt("crash", failure=failure, can_resume=True)

    missing, garbled = ({"_target_": "fractions.Fraction", "_args_": each} for each in ([1, 0], ["x"]))
    assert "ZeroDivisionError" in crash_of(**missing).failure.what
    assert goes_on(crash_of(**missing), crash_of(**garbled))
    assert not goes_on(crash_of(**missing), crash_of(**missing))


def test_an_app_that_does_not_tell_its_step_is_requeued_ten_times():
    blind = attempt("timeout", first=None, saved_blind=True)
    assert goes_on(*[blind] * 10)
    assert "Call should_stop(step)" in follows(*[blind] * 11).reason


def test_a_number_is_a_fixed_budget_of_timeouts():
    assert goes_on(attempt("timeout"), attempt("timeout"), max_num_timeout=2)
    assert "max_num_timeout=0 is used up" in follows(attempt("timeout", saved=9), max_num_timeout=0).reason


def test_the_same_failure_straight_from_a_snapshot_gets_one_try_from_the_disk():
    first, from_snapshot = crash("exception", 5, saved=4), crash("exception", 5, first=None)
    assert goes_on(first, from_snapshot)
    assert not goes_on(first, from_snapshot, crash("exception", 5, first=5))
    assert not goes_on(crash("exception", 5, saved=5), from_snapshot)


def test_preemption_uses_up_nothing():
    preempted = [attempt("preemption")] * 50
    assert goes_on(*preempted, attempt("timeout"), max_num_timeout=1)
    assert goes_on(*preempted, crash(), max_restarts=1)


@pytest.mark.parametrize(
    "mishap", [crash(first=None), crash("cuda"), crash("rendezvous"), attempt("node_failure")]
)
def test_restarts_without_progress_are_bounded(mishap):
    assert goes_on(*[mishap] * 3)
    assert "max_restarts=3 is used up" in follows(*[mishap] * 4).reason
    assert not goes_on(mishap, mishap, attempt("preemption"), mishap, mishap)
    assert goes_on(*[mishap] * 3, replace(mishap, saved_step=1), mishap, mishap)
    assert not goes_on(mishap, max_restarts=0)


def test_resuming_further_on_proves_a_save_that_we_were_not_told_of():
    assert goes_on(*[crash(first=10 * number + 1) for number in range(20)])


def test_an_exception_is_retried_only_where_that_can_help():
    assert goes_on(crash("exception", step=5))
    assert not goes_on(crash("exception", first=None))
    assert not goes_on(crash("exception", first=None), max_restarts=5)
    assert not goes_on(crash("exception", step=5, can_resume=False))
    assert goes_on(crash("exception", first=None, can_resume=False), max_restarts=1)
    assert not goes_on(crash("setup", step=5), max_restarts=5)


@pytest.mark.parametrize("kind", ["exception", "fault", "hang"])
def test_the_same_failure_twice_at_one_step_is_a_bug(kind):
    assert "twice in the same way" in follows(crash(kind, 5), crash(kind, 5)).reason
    assert goes_on(crash(kind, 5), crash(kind, 6))
    assert goes_on(crash(kind, 5), crash(kind, 5, what="another"))


def test_a_message_that_changes_does_not_disguise_a_bug():
    def raised(text, step):
        failure = replace(describe_failure(ValueError(text), 0), step=step)
        return attempt("crash", failure=failure, can_resume=True)

    assert not goes_on(raised("at 0x1", 5), raised("at 0x2", 5))
    assert goes_on(raised("at 0x1", None), raised("at 0x2", None))


def test_bad_nodes():
    assert bad_nodes([crash(), crash(), crash(host="b"), *[crash("exception")] * 5]) == []
    assert bad_nodes(
        [attempt("node_failure", lost_hosts=["c"]), crash("gpus", host="b"), *[crash()] * 3]
    ) == list("abc")


def test_a_run_that_makes_progress_moves_only_for_the_gpus_errors():
    def crashes(kind, saved_steps):
        return [replace(crash(kind), hosts=["a", "b"], saved_step=step) for step in saved_steps]

    assert bad_nodes(crashes("kill", range(1, 9))) == bad_nodes(crashes("hang", [3, 3, 3])) == []
    assert bad_nodes(crashes("kill", [3, 3, 3, 3])) == bad_nodes(crashes("cuda", [1, 2, 3])) == ["a"]


@pytest.mark.parametrize(
    ("line", "view"),
    [
        ("RUNNING|None|0|N/A|500|", JobView("running", None, 500)),
        ("RUNNING|None|0|480|500|", JobView("running", "preemption", 500)),
        ("COMPLETING|None|1|480|N/A|", JobView("requeued", "preemption")),
        ("COMPLETING|BeginTime|1|N/A|N/A|", JobView("requeued")),
        ("COMPLETING|TimeLimit|0|N/A|500|", JobView("ending", "timeout")),
        ("COMPLETING|None|0|500|500|", JobView("ending", "preemption")),
        ("COMPLETING|None|0|480|490|", JobView("ending", "cancelled")),
        ("COMPLETING|None|0|N/A|490|", JobView("ending", "cancelled")),
        ("COMPLETING|NodeDown|0|N/A|490|", JobView("ending", "node_failure")),
    ],
)
def test_what_squeue_says(line, view):
    assert parse_view(line, restarts_at_start=0) == view


@pytest.mark.parametrize(
    ("number", "report", "view", "ended_by"),
    [
        (signal.SIGUSR2, Stopped(), JobView("running"), "timeout"),
        (signal.SIGUSR2, Stopped(), JobView("running", "preemption"), "preemption"),
        (signal.SIGUSR2, Finished(), JobView("running"), "completed"),
        (signal.SIGUSR2, Failed(Failure("a", "raised", "exception")), JobView("running"), "crash"),
        (signal.SIGTERM, Stopped(), JobView("ending", "cancelled"), "cancelled"),
        (signal.SIGTERM, Stopped(), JobView("unknown"), "preemption"),
        (signal.SIGTERM, Failed(Failure("a", "died", "kill")), JobView("requeued"), "preemption"),
    ],
)
def test_slurm_and_not_the_signal_tells_the_cause(number, report, view, ended_by):
    state = AttemptState(world_size=1)
    state.signalled(number, "a")
    state.hear(0, "a", report)
    assert what_ended(state, view, is_foreground=False)[0] == ended_by


def test_a_rank_that_returns_early_is_the_apps_own_bug():
    state = AttemptState(world_size=2)
    state.hear(1, "a", Finished())
    state.hear(0, "a", Failed(Failure("a", "raised", "echo", 0)))
    ended_by, failure = what_ended(state, JobView("running"), is_foreground=False)
    assert not goes_on(attempt(ended_by, failure=failure))


def test_ranks_that_slurm_kills_in_a_preemption_speak_against_no_node():
    assert bad_nodes([attempt("preemption", failure=Failure("a", "died", "kill", 0))] * 3) == []


@pytest.mark.parametrize(
    ("ended", "words"),
    [
        (crash("exception", first=None), "before its first step"),
        (crash("exception", can_resume=False), "no Checkpointer"),
        (crash("setup"), "in the same way"),
        (attempt("crash"), "raise Interrupted itself"),
    ],
)
def test_a_run_that_gets_no_restart_is_told_why(ended, words):
    assert follows(ended).state == "failed"
    assert words in follows(ended).reason
