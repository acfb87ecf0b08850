"""How a job has itself started again, with stand-ins for SLURM's commands and the clock."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from dist_runtime.scheduler import commands, relay, slurm_job
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import AtLimit, Cancelled
from dist_runtime.system import files
from support.jobs import FakeClock, make_context

ENV = {
    "SLURM_JOB_ID": "9",
    "SLURM_ARRAY_JOB_ID": "7",
    "SLURM_ARRAY_TASK_ID": "2",
    "SLURM_JOB_NODELIST": "n[1-2]",
}
RUNNING, REQUEUED, CANCELLED = (
    "RUNNING|None|0|N/A|900|",
    "COMPLETING|None|1|N/A|N/A|",
    "COMPLETING|None|0|N/A|50|",
)
DOWN = SlurmError("Unable to contact slurm controller")


@pytest.fixture
def carry_on(tmp_path, monkeypatch):
    """Takes the answers of each command, in turn. Returns the next job, and the commands but squeue."""
    monkeypatch.setattr(slurm_job, "time", FakeClock())

    def go(avoided=(), prefers_successor=False, **answers):
        def run(*command, **_):
            ran.append(" ".join(command))
            queued = answers.get(command[0], [""])
            if isinstance(answer := queued.pop(0) if len(queued) > 1 else queued[0], Exception):
                raise answer
            return answer

        ran = []
        monkeypatch.setattr(commands, "run", run)
        job = slurm_job.SlurmJob(ENV, make_context(tmp_path).batch, lambda _: tmp_path / "no relay")
        found = job.carry_on(
            make_context(tmp_path).batch, Path("job.sh"), list(avoided), prefers_successor=prefers_successor
        )
        return found, [command for command in ran if not command.startswith("squeue")]

    return go


REQUEUE = "scontrol requeue Incomplete 7_2"
SUCCESSOR = "sbatch --parsable --dependency= --array=2 --exclude=n1 --hold job.sh"


def test_it_requeues_its_own_element_and_then_excludes_the_bad_node(carry_on):
    assert carry_on(["n1"], squeue=[REQUEUED]) == (
        "7_2",
        [REQUEUE, "scontrol update JobId=7_2 ExcNodeList=n1"],
    )


@pytest.mark.parametrize("error", [DOWN, SlurmError("Unexpected message received"), SlurmError("Quite new")])
def test_any_error_but_a_refusal_is_waited_out(carry_on, error):
    answers = {"scontrol": [*[error] * 500, ""], "squeue": [error, error, REQUEUED]}
    assert carry_on(**answers) == ("7_2", [REQUEUE] * 501)


def test_a_successor_that_sbatch_has_made_despite_an_error_is_found(carry_on):
    held = (
        "7_2|JobHeldUser|job.sh\n10_1|JobHeldUser|job.sh\n12_2|JobHeldUser|other.sh\n11_2|JobHeldUser|job.sh"
    )
    answers = {"squeue": [RUNNING, "", RUNNING, held, RUNNING], "sbatch": [DOWN]}
    assert carry_on(["n1"], True, **answers) == ("11_2", [SUCCESSOR])


@pytest.mark.parametrize("sbatch", [DOWN, "11"])
def test_scancel_wins_while_a_successor_is_submitted(carry_on, sbatch):
    with pytest.raises(Cancelled):
        carry_on(["n1"], True, squeue=[RUNNING, "", RUNNING, CANCELLED], sbatch=[sbatch, AssertionError()])


def test_a_filter_that_refuses_a_successor_in_its_own_words_leads_to_a_requeue(carry_on):
    answers = {"squeue": [*[RUNNING] * 7, REQUEUED], "sbatch": [SlurmError("Unspecified error")]}
    assert carry_on(["n1"], True, **answers)[1][:4] == [*[SUCCESSOR] * 3, REQUEUE]


def test_no_room_for_the_only_way_on_is_told_apart(carry_on):
    refused, full = SlurmError("presently disabled"), SlurmError("QOSMaxSubmitJobPerUserLimit")
    with pytest.raises(AtLimit, match="QOSMaxSubmitJobPerUserLimit"):
        carry_on(scontrol=[refused], squeue=[RUNNING], sbatch=[full])


def test_other_lines_from_squeue_cancel_nothing(carry_on):
    assert carry_on(squeue=[f"CLUSTER: a\nWelcome | 2 | you\n{REQUEUED}\nBye"]) == ("7_2", [REQUEUE])
    assert carry_on(squeue=["Down for repairs"]) == ("7_2", [REQUEUE])


def test_a_refused_requeue_leads_to_a_successor(carry_on):
    refused = [SlurmError("Requested operation is presently disabled")]
    assert carry_on(["n1"], scontrol=refused, squeue=[RUNNING], sbatch=["11"]) == (
        "11_2",
        [REQUEUE, SUCCESSOR],
    )


def test_a_lost_node_leads_to_a_successor_and_else_to_a_requeue(carry_on):
    assert carry_on(["n1"], True, squeue=[RUNNING], sbatch=["11"]) == ("11_2", [SUCCESSOR])
    found, ran = carry_on(
        ["n1"],
        True,
        squeue=[RUNNING, "", RUNNING, REQUEUED],
        sbatch=[SlurmError("QOSMaxSubmitJobPerUserLimit")],
    )
    assert (found, ran[:2]) == ("7_2", [SUCCESSOR, REQUEUE])


def test_scancel_wins(carry_on):
    with pytest.raises(Cancelled):
        carry_on(squeue=[CANCELLED], sbatch=[AssertionError("a cancelled job has no successor")])


def test_a_folder_that_refuses_a_request_for_the_relay_is_waited_out(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "write_bytes", Mock(side_effect=PermissionError(13, "Permission denied")))
    with pytest.raises(SlurmError, match="Permission denied") as raised:
        relay.run(tmp_path, ["scontrol", "requeue", "7"], 1)
    assert (raised.value.is_outage, raised.value.is_refusal) == (True, False)


@pytest.mark.parametrize(
    "said", ["Reached jobs per hour limit", "MaxJobCount limit reached", "temporarily unable to accept job"]
)
def test_a_limit_on_new_jobs_does_not_keep_a_job_from_its_requeue(carry_on, said):
    answers = {"squeue": [RUNNING] * 7 + [REQUEUED], "sbatch": [SlurmError(said)]}
    job_id, ran = carry_on(["n1"], True, **answers)
    assert (job_id, ran[:4]) == ("7_2", [*[SUCCESSOR] * 3, REQUEUE])
