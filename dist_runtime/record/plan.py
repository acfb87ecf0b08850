"""What the launcher writes before it submits: the app, the runs and how to run them."""

from typing import Any, Literal

from msgspec import Struct

from dist_runtime.record.search import Search

FORMAT = 1

# Stands for `hydra.job.id` in whatever is worked out before the job exists.
JOB_ID_MARK = "@JOB_ID@"


class Replay(Struct, frozen=True, tag="replay"):
    """Reach the task function by running the user's command again, up to its `@hydra.main` call."""

    kind: Literal["script", "module"]
    target: str
    arguments: list[str]
    start_dir: str
    import_root: str  # the folder that holds the script or the top package
    function: str
    earlier_calls: int


class Pickled(Struct, frozen=True, tag="pickled"):
    """Load the task function from a pickle, because no command leads to it."""

    import_path: list[str]


class Sweep(Struct, frozen=True):
    """What is the same for all runs of a sweep: how to reach the app and its configs."""

    format: int
    id: str
    created: float
    folder: str  # where it was made; a copy elsewhere can be read, but not resumed
    is_local: bool
    executable: str
    fingerprint: str  # of the command, by which a process below a rank knows not to submit it again
    app: Replay | Pickled
    python_flags: list[str]
    cwd: str
    task_name: str
    config_name: str | None
    search_path: list[tuple[str, str]]
    hydra_overrides: list[str]
    script_env: dict[str, str] = {}  # the start-up variables that the script's own top-level code has set
    slurm_env: dict[str, str] | None = None  # the user's variables for SLURM, in the shell that launched it

    def run_id(self, run: "Run") -> str:
        return f"{self.id}-{run.index}"


class Code(Struct, frozen=True):
    """The code that runs use."""

    roots: list[str]  # the folders that hold it, the app's own project first
    config_dirs: list[str] = []  # those of the roots in which Hydra searches
    copy: str | None = None  # below this, each file has its own absolute path; None if it is not frozen
    commit: str | None = None
    is_dirty: bool = False
    files: int = 0


class Layout(Struct, frozen=True):
    """How a run is divided into tasks, ranks and GPUs."""

    nodes: int
    tasks_per_node: int
    ranks_per_task: int
    gpus_per_rank: int
    device: Literal["cpu", "cuda"]
    cpus_per_task: int | None

    @property
    def tasks(self) -> int:
        return self.nodes * self.tasks_per_node

    @property
    def ranks_per_node(self) -> int:
        return self.tasks_per_node * self.ranks_per_task

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def gpus_per_node(self) -> int:
        return self.ranks_per_node * self.gpus_per_rank


class Slots(Struct, frozen=True):
    """How many runs a job does side by side, and how many of them share each GPU."""

    count: int = 1
    per_gpu: int = 1

    @property
    def shares(self) -> int:
        """Into how many parts the job's GPUs are divided."""
        return -(-self.count // self.per_gpu)

    def gpus(self, layout: Layout) -> int:
        """The job's GPUs per node, for runs of this layout."""
        return self.shares * layout.gpus_per_node

    def share_of(self, slot: int) -> int:
        """The number of the slot's share of the GPUs. Slots take turns, so that a few runs spread out."""
        return slot % self.shares

    def place_of(self, slot: int) -> int:
        """The slot's place if they are ordered by their GPUs, as their CPUs should be."""
        return sorted(range(self.count), key=self.share_of).index(slot)

    def on_gpus_of(self, slot: int) -> range:
        """The slots that have the same GPUs as this one."""
        return range(self.share_of(slot), self.count, self.shares)


class Policy(Struct, frozen=True):
    """The launcher keys that supervisors act on."""

    master_ports: tuple[int, int] | None
    network_interface: str | None
    rendezvous_timeout_s: int
    preload: list[str] | None  # besides torch; None for a fresh interpreter per rank
    signal_delay_s: int
    max_num_timeout: int | None
    max_restarts: int | None
    hang_timeout_s: float | None
    binds_cpus: bool = False  # whether the user has left it to us where ranks run


class CachedValue(Struct, frozen=True):
    """What a caching resolver such as `now` answered at submission."""

    resolver: str
    arguments: list[str]
    value: str | int | float | bool | None


class ResumeCheck(Struct, frozen=True):
    """What `check_resume` asks of a run: to trace this many steps, and to restart after some."""

    steps: int
    restarts_after: list[int] = []  # a step for each attempt


class Run(Struct, frozen=True, omit_defaults=True):
    """One configuration of a sweep, and its folder."""

    index: int
    overrides: list[str]
    sweep_dir: str
    subdir: str
    startup_env: dict[str, str]
    cached: list[CachedValue]
    check: ResumeCheck | None = None
    hydra_overrides: list[str] | None = None  # those of the command that extended the sweep with it
    changes: list[str] = []  # by `resume --set`, which `overrides` include
    has_completed_before: bool = False  # those changes, so a search no longer stops it
    changed_in: int = 0  # the plan with the last of those. To have completed before that does not count


class Group(Struct, frozen=True):
    """Runs that have the same launcher keys."""

    keys: dict[str, Any]
    runs: list[Run]
    search: Search | None = None  # its runs are trials, whose points are added to their overrides


class Plan(Struct, frozen=True):
    """What one call of the sweeper, or one `resume`, asks for. A run belongs to the last plan that has it."""

    number: int
    created: float
    code: Code
    groups: list[Group]


class Author(Struct, frozen=True):
    """The process that submits a batch."""

    host: str
    uid: int
    pid: int
    at: float


class Batch(Struct, frozen=True):
    """Runs of one group that are submitted together, as one job for each `runs_per_job` of them.

    A job does those very runs, unless it takes its runs from a queue.
    """

    number: int
    plan: int
    author: Author
    code: Code
    layout: Layout
    policy: Policy
    runs_per_job: int
    runs: list[Run]
    sbatch_arguments: list[str] = []
    exclude: str | None = None  # the user's own
    logs: tuple[str, str] | None = None  # a folder, and below it the pattern of each job's own
    hidden_variables: list[str] = []  # from sbatch, since they would beat the script
    has_time_min: bool = False
    names_clusters: bool = False
    slots: Slots = Slots()
    queue: int | None = None  # the number of the plan's group whose runs its jobs share
    search: Search | None = None
    job_count: int | None = None  # if `runs_per_job` does not give it

    @property
    def jobs(self) -> int:
        return self.job_count or -(-len(self.runs) // self.runs_per_job)

    @property
    def shares_jobs(self) -> bool:
        """Whether a job may have several runs."""
        return self.runs_per_job > 1 or self.queue is not None

    def runs_of(self, position: int) -> list[Run]:
        return self.runs[position * self.runs_per_job : (position + 1) * self.runs_per_job]

    def job_id(self, submission: "Submission", position: int) -> str:
        return f"{submission.id}_{position}" if self.jobs > 1 else submission.id


class Submission(Struct, frozen=True):
    """What the scheduler answered."""

    id: str
    cluster: str | None = None
