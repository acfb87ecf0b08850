"""How a job has itself started again, with stand-ins for SLURM's commands and the clock."""

from pathlib import Path

import pytest

from dist_runtime.scheduler import commands, slurm_job
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import Cancelled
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

    def go(avoided=(), has_lost_node=False, **answers):
        def run(*command, timeout_s):
            ran.append(" ".join(command))
            queued = answers.get(command[0], [""])
            if isinstance(answer := queued.pop(0) if len(queued) > 1 else queued[0], Exception):
                raise answer
            return answer

        ran = []
        monkeypatch.setattr(commands, "run", run)
        job = slurm_job.SlurmJob(ENV, 1, lambda _: tmp_path / "no relay")
        found = job.carry_on(
            make_context(tmp_path).batch, Path("job.sh"), list(avoided), has_lost_node=has_lost_node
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


def test_an_outage_is_waited_out_but_not_for_ever(carry_on):
    assert carry_on(scontrol=[DOWN, DOWN, ""], squeue=[REQUEUED]) == ("7_2", [REQUEUE] * 3)
    with pytest.raises(SlurmError, match="Unable to contact"):
        carry_on(scontrol=[DOWN], squeue=[DOWN], sbatch=[AssertionError("a successor could double the run")])


def test_a_refused_requeue_leads_to_a_successor(carry_on):
    refused = [SlurmError("Requested operation is presently disabled")]
    assert carry_on(["n1"], scontrol=refused, squeue=[RUNNING], sbatch=["11"]) == (
        "11_2",
        [REQUEUE, SUCCESSOR],
    )


def test_a_lost_node_leads_to_a_successor_and_else_to_a_requeue(carry_on):
    assert carry_on(["n1"], True, squeue=[RUNNING], sbatch=["11"]) == ("11_2", [SUCCESSOR])
    found, ran = carry_on(
        ["n1"], True, squeue=[RUNNING, REQUEUED], sbatch=[SlurmError("QOSMaxSubmitJobPerUserLimit")]
    )
    assert (found, ran[:2]) == ("7_2", [SUCCESSOR, REQUEUE])


def test_scancel_wins(carry_on):
    with pytest.raises(Cancelled):
        carry_on(squeue=[CANCELLED], sbatch=[AssertionError("a cancelled job has no successor")])
