"""Submitting at a site's limits and through errors, with stand-ins for SLURM and the clock."""

import dataclasses
import os
from unittest import mock

import pytest
from msgspec.structs import replace

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Code, Group, Plan, Run, Submission
from dist_runtime.scheduler import backends, slurm
from dist_runtime.scheduler.interface import ArrayTooLong, AtLimit, Unreachable
from dist_runtime.sweep.plan.settings import Settings
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.sweep.submit import submitter, targets
from support.jobs import FakeClock, make_context


class Site(slurm.SlurmScheduler):
    """`errors` come from the next sbatch calls, each with whether the job is queued all the same."""

    def __init__(self, longest_array=1000, room=1000, errors=()):
        super().__init__()
        self.longest_array, self.room, self.errors, self.jobs = longest_array, room, list(errors), {}
        self.at_once = []

    def submit(self, request, script_file):
        self.directives = request.directives
        size = int(request.directives.get("array", "0-0%").partition("%")[0].partition("-")[2]) + 1
        if size > self.longest_array:
            raise ArrayTooLong(self.longest_array)
        if sum(self.jobs.values()) + size > self.room:
            raise AtLimit("QOSMaxSubmitJobPerUserLimit")
        error, is_queued = self.errors.pop(0) if self.errors else (None, True)
        if is_queued:
            self.at_once.append(min(size, int(request.directives.get("array", "%1").partition("%")[2])))
            assert script_file not in self.jobs
            self.jobs[script_file] = size
        if error:
            raise error
        return self.find(script_file, 0)

    def find(self, script, uid):
        return Submission(str(list(self.jobs).index(script))) if script in self.jobs else None


@pytest.fixture
def submitter_at(tmp_path, monkeypatch):
    """For a sweep of ten runs, by default."""
    monkeypatch.setattr(submitter, "time", FakeClock())
    monkeypatch.setattr(targets, "require_slurm", lambda: None)

    def make(site, array_parallelism=256, runs=10, **sweep):
        monkeypatch.setattr(backends, "make_scheduler", lambda is_local: site)
        context = make_context(tmp_path)
        keys = dataclasses.asdict(
            Settings(submitit_folder="logs/%j", name="app", array_parallelism=array_parallelism)
        )
        del keys["_target_"]
        runs = [Run(index, [], str(tmp_path), str(index), {}, []) for index in range(runs)]
        context.sweep_record.add_plan(Plan(0, 0, Code([]), [Group(keys, runs)]))
        return submitter.Submitter(
            SweepState(context.sweep_record, is_local=False), replace(context.sweep, **sweep)
        )

    return make


def submitted(made):
    return sum(view.job_id is not None for view in made.sweep_state.look(asking=False))


def test_arrays_are_split_at_the_sites_limit(submitter_at):
    (made := submitter_at(site := Site(longest_array=4))).feed()
    assert (list(site.jobs.values()), submitted(made)) == ([4, 4, 2], 10)


def test_runs_are_fed_in_as_there_is_room(submitter_at):
    (made := submitter_at(site := Site(room=3))).feed()
    assert (submitted(made), made.held_by) == (3, "the site's limit QOSMaxSubmitJobPerUserLimit")
    site.room = 100
    made.feed()
    assert (submitted(made), sum(site.jobs.values()), made.held_by) == (10, 10, "")


def test_runs_that_are_fed_in_later_share_array_parallelism_with_the_earlier(submitter_at):
    (made := submitter_at(site := Site(room=4), array_parallelism=4, runs=8)).feed()
    site.room = 100
    made.feed()
    assert site.at_once == [2, 2]


def test_runs_that_the_site_has_no_room_for_take_no_share_of_array_parallelism(submitter_at):
    submitter_at(site := Site(room=20), array_parallelism=40, runs=200).feed()
    assert sum(site.at_once) == 20


def test_a_guess_at_the_room_that_is_too_low_does_not_give_each_run_a_job_of_its_own(submitter_at):
    submitter_at(site := Site(), array_parallelism=4, runs=40).feed(room=1)
    assert (list(site.jobs.values()), site.at_once) == ([1, 1, 38], [1, 1, 3])


def test_nothing_is_submitted_from_a_folder_that_has_been_moved(submitter_at):
    with pytest.raises(UsageError, match="Move it back"):
        submitter_at(Site(), folder="/no/longer/here").feed()


def test_later_runs_get_the_variables_of_the_shell_that_launched_the_sweep(submitter_at):
    with mock.patch.dict(os.environ, SBATCH_ACCOUNT="other", SBATCH_QOS="low"):
        submitter_at(site := Site(), slurm_env={"SBATCH_ACCOUNT": "lab", "SBATCH_GRES": "gpu:4"}).feed()
    assert [site.directives.get(option) for option in ("account", "gres", "qos")] == ["lab", "gpu:4", None]


@pytest.mark.parametrize("is_queued", [True, False])
def test_a_timeout_never_doubles_or_loses_a_run(submitter_at, is_queued):
    (made := submitter_at(site := Site(errors=[(Unreachable("Socket timed out"), is_queued)]))).feed()
    assert (list(site.jobs.values()), submitted(made)) == ([10], 10)


def test_a_long_outage_holds_the_runs_back_until_the_next_try(submitter_at):
    (made := submitter_at(site := Site(errors=[(Unreachable("down"), False)] * 7))).feed()
    assert (site.jobs, made.held_by) == ({}, "a controller that does not answer (down)")
    made.feed()
    assert (list(site.jobs.values()), submitted(made)) == ([10], 10)


def test_a_refusal_leaves_no_batch_on_record(submitter_at):
    made = submitter_at(Site(errors=[(UsageError("Invalid account"), False)]))
    with pytest.raises(UsageError, match="Invalid account"):
        made.feed()
    assert made.sweep_state.record.numbers("batches") == []
