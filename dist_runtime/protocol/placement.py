"""Which rank this process is, as a pure function of its environment."""

from collections.abc import Mapping
from dataclasses import dataclass

from dist_runtime.errors import StartupError
from dist_runtime.system.hostlist import expand_counts, expand_hosts

# SLURM numbers its batch, extern and interactive steps from here up. None of them is a parallel step.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Placement:
    """A rank's place in its world."""

    rank: int = 0
    local_rank: int = 0
    node_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    num_nodes: int = 1

    def as_environment(self) -> dict[str, str]:
        """torchrun's variables for this place, in the order of the fields."""
        values = {
            "RANK": self.rank,
            "LOCAL_RANK": self.local_rank,
            "GROUP_RANK": self.node_rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_WORLD_SIZE": self.local_world_size,
            "GROUP_WORLD_SIZE": self.num_nodes,
        }
        return {name: str(value) for name, value in values.items()}


def torchrun_environment(place: Placement, master_address: str, master_port: int) -> dict[str, str]:
    """All that torchrun tells a rank about its world."""
    role = {"ROLE_NAME": "default", "ROLE_RANK": str(place.rank), "ROLE_WORLD_SIZE": str(place.world_size)}
    return {**place.as_environment(), **role, "MASTER_ADDR": master_address, "MASTER_PORT": str(master_port)}


RANK_VARIABLES = frozenset(torchrun_environment(Placement(), "", 0))


def detect(env: Mapping[str, str]) -> Placement:
    """This process's place, from the variables of torchrun, submitit or srun. With none it is alone."""
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            place = _from_torchrun(env)
        elif "SUBMITIT_LOCAL_GLOBALID" in env:
            rank, tasks = int(env["SUBMITIT_LOCAL_GLOBALID"]), int(env["SUBMITIT_LOCAL_NTASKS"])
            place = Placement(rank=rank, local_rank=rank, world_size=tasks, local_world_size=tasks)
        else:
            place = _from_srun(env) if in_parallel_step(env) else Placement()
        if not 0 <= place.rank < place.world_size:
            raise ValueError(f"rank {place.rank} lies outside a world of {place.world_size}")
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise StartupError(
            f"The environment does not describe a rank ({error!r}). Correct RANK, WORLD_SIZE, LOCAL_RANK "
            "and LOCAL_WORLD_SIZE, or unset them to run alone."
        ) from None
    return place


def in_parallel_step(env: Mapping[str, str]) -> bool:
    """Whether srun has started this process as one of a step's tasks.

    salloc, a batch script and `srun --pty` set SLURM_NTASKS too, yet run one process.
    """
    step = int(env.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP))
    return 0 <= step < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in env


def step_hosts(env: Mapping[str, str]) -> list[str]:
    """The nodes of this SLURM step."""
    return expand_hosts(env.get("SLURM_STEP_NODELIST", ""))


def _from_torchrun(env: Mapping[str, str]) -> Placement:
    rank, world_size = int(env["RANK"]), int(env["WORLD_SIZE"])
    # Scripts that set RANK by hand around srun seldom set the rest.
    is_task = in_parallel_step(env) and env.get("SLURM_STEP_NUM_TASKS") == str(world_size)
    if is_task:
        guess = _from_srun(env)
    else:
        per_node = int(env.get("LOCAL_WORLD_SIZE", world_size))
        guess = Placement(
            rank, rank % per_node, rank // per_node, world_size, per_node, world_size // per_node
        )
    return Placement(*(int(env.get(name, value)) for name, value in guess.as_environment().items()))


def _from_srun(env: Mapping[str, str]) -> Placement:
    tasks = expand_counts(env["SLURM_STEP_TASKS_PER_NODE"])
    node_rank = int(env["SLURM_NODEID"])
    return Placement(
        rank=int(env["SLURM_PROCID"]),
        local_rank=int(env["SLURM_LOCALID"]),
        node_rank=node_rank,
        world_size=sum(tasks),
        local_world_size=tasks[node_rank],
        num_nodes=len(tasks),
    )
