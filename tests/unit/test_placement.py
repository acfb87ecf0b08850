import pytest

from dist_runtime.errors import StartupError
from dist_runtime.protocol.placement import Placement, detect
from dist_runtime.system.hostlist import expand_hosts

SRUN = {
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "7",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "3",
}
LAST_TASK = Placement(rank=6, local_rank=0, node_rank=3, world_size=7, local_world_size=1, num_nodes=4)


def test_srun_with_uneven_nodes():
    assert detect(SRUN) == LAST_TASK


def test_rank_set_by_hand_around_srun():
    assert detect({**SRUN, "RANK": "6", "WORLD_SIZE": "7"}) == LAST_TASK


def test_torchrun_wins_over_the_srun_that_started_it():
    place = Placement(rank=13, local_rank=1, node_rank=3, world_size=16, local_world_size=4, num_nodes=4)
    assert detect(SRUN | place.as_environment()) == place


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
        {**SRUN, "SLURM_STEP_ID": "4294967290"},
        {**SRUN, "SLURM_PTY_PORT": "4000"},
    ],
    ids=["python", "batch script", "salloc", "srun --pty"],
)
def test_a_world_of_one(env):
    assert detect(env) == Placement()


@pytest.mark.parametrize("rank", ["two", "2"])
def test_nonsense(rank):
    with pytest.raises(StartupError, match="unset them to run alone"):
        detect({"RANK": rank, "WORLD_SIZE": "2"})


def test_host_lists():
    assert expand_hosts("a[08-10,12],r[1-2]n[1,3].ib b") == [
        *("a08", "a09", "a10", "a12"),
        *("r1n1.ib", "r1n3.ib", "r2n1.ib", "r2n3.ib", "b"),
    ]
