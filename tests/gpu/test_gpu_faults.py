"""Errors and hangs under CUDA and NCCL, with dist_local."""

import subprocess
import sys

import pytest

from support import slow
from support.interruptions import endings

pytestmark = pytest.mark.usefixtures("stand_in")

TOP = """
    import gpu_lab, torch, torch.distributed as dist
    ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", -1))

    def step(number):
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        total.item()
        dist_runtime.should_stop(number)
"""
TWO = "gpus_per_node=2"

# The other rank stays away, so the watchdog has a collective to look at, and the rank itself is asleep.
SEEN_BY_THE_WATCHDOG = """
    dist_runtime.init()
    if ATTEMPT < len(cfg.faults):
        rank, call, code = cfg.faults[ATTEMPT]
        if RANK == rank:
            dist.all_reduce(torch.empty(1, device="cuda"))
            getattr(gpu_lab, call)(code)
        wait_for_file("never")
"""
# Or the watchdog would wait a minute for the ranks' dumps before it aborts.
PROMPTLY = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250"}


def test_what_nccls_watchdog_saw_is_the_cause_and_decides_the_kind(project):
    project.app(
        SEEN_BY_THE_WATCHDOG, top=TOP, config="faults: [[1, fail, 214], [1, fail, 700], [0, fail_nccl, 2]]"
    )
    project.sweep(TWO, **PROMPTLY).succeeds()
    ecc, address, network = (attempt.failure for attempt in project.status().attempts[:3])
    assert [(each.rank, each.kind) for each in (ecc, address, network)] == [
        (1, "gpus"),
        (1, "fault"),
        (0, "cuda"),
    ]
    assert (
        ecc.what
        == "was killed by SIGABRT: NCCL's watchdog saw CUDA error: uncorrectable ECC error encountered"
    )
    assert "illegal memory access" in address.what
    assert "unhandled system error" in network.what


def test_the_watchdogs_words_are_also_found_where_stderr_is_no_file(project):
    project.app(SEEN_BY_THE_WATCHDOG, top=TOP, config="faults: [[0, fail, 214]]")
    command = [sys.executable, "app.py", *project.sweep_arguments(TWO)]
    done = subprocess.run(command, cwd=project.path, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "uncorrectable ECC" in project.status().attempts[0].failure.what
    assert "terminate called after throwing" in done.stderr


@pytest.mark.parametrize(
    ("keys", "statement", "env", "words"),
    [
        (TWO, "dist_runtime.init(); torch.empty(2**40, device='cuda')", {}, "CUDA out of memory"),
        (TWO, "torch.cuda.set_device(7)", {}, "invalid device ordinal"),
        (TWO, "dist.init_process_group('nccl'); step(0)", {}, "Duplicate GPU detected"),
        (
            TWO,
            "dist_runtime.init(); dist.all_reduce(torch.ones(1))",
            {},
            'init(backend="cpu:gloo,cuda:nccl")',
        ),
        ("", "torch.ones(1).cuda()", {"CUDA_VISIBLE_DEVICES": ""}, "Set hydra.launcher.gpus_per_node"),
        (TWO, "pass", {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:10"}, "max_split_size_mb"),
    ],
    ids=[
        "out of memory",
        "no such GPU",
        "two ranks on one GPU",
        "a CPU tensor",
        "no GPU asked for",
        "a wrong setting",
    ],
)
def test_a_bad_program_fails_the_run_at_once(project, keys, statement, env, words):
    project.app(statement, top=TOP)
    assert words in project.sweep(keys, **env).fails()
    assert endings(project) == ["crash"]


def test_the_check_opens_each_gpu_and_names_the_one_that_fails(project):
    project.app("report()")
    output = project.sweep(f"{TWO} max_restarts=0", GPU_LAB_ERROR="2", GPU_LAB_FAULT_GPU="1").fails()
    assert "has 2 GPUs to use, but opening GPU 1 failed: CUDA error: out of memory" in output
    assert (project.status().attempts[0].failure.kind, project.reports()) == ("gpus", [])


def test_the_gpus_are_checked_again_only_after_a_failure_that_they_may_have_caused(project, gpu_log):
    project.app(
        top=TOP,
        body="""
            dist_runtime.init()
            if ATTEMPT == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if ATTEMPT == 1:
                gpu_lab.fail(gpu_lab.LAUNCH_FAILURE)
            step(0)
        """,
    )
    project.sweep("gpus_per_node=1").succeeds()
    openers = [line.split()[3] for line in gpu_log.read_text().splitlines() if "context gpu=0" in line]
    assert openers == ["rank=-", "rank=0", "rank=0", "rank=-", "rank=0"]


@pytest.mark.parametrize("keys", [TWO, slow("gpus_per_node=4 gpus_per_rank=2")])
def test_timeout_s_bounds_the_start_of_nccl(project, keys):
    project.app("dist_runtime.init(timeout_s=10)")
    output = project.sweep(f"{keys} max_restarts=0", GPU_LAB_NCCL_INIT_HANG="1").fails()
    assert "NCCL did not start within 10 s" in output
    project.assert_no_process_left()


def test_a_hang_is_blamed_on_the_rank_that_did_not_join(project):
    """By their stacks, the one rank in `.item()` would be the odd one out."""
    project.app(
        top=TOP,
        body="""
            def load_batch():
                time.sleep(1000)

            dist_runtime.init()
            for number in range(5):
                if (ATTEMPT, number) == (0, 3) and RANK > 0:
                    load_batch()
                step(number)
        """,
    )
    project.sweep("gpus_per_node=3 hang_timeout_s=10").succeeds()
    failure = project.status().attempts[0].failure
    assert (endings(project), failure.rank) == (["hang", "completed"], 1)
    assert failure.what.startswith("is in load_batch, app.py:")
    assert failure.what.endswith("like rank 2, and has not joined all_reduce; 1 rank waits in all_reduce")


def test_a_collective_that_nccl_times_out_is_blamed_on_the_rank_that_did_not_join(project):
    project.app(
        top=TOP,
        body="""
            dist_runtime.init(timeout_s=15 if ATTEMPT == 0 else 600)
            step(0)
            if (ATTEMPT, RANK) == (0, 1):
                time.sleep(1000)
            step(1)
        """,
    )
    project.sweep(TWO, **PROMPTLY).succeeds()
    failure = project.status().attempts[0].failure
    assert (endings(project), failure.rank) == (["hang", "completed"], 1)
    assert "has not joined all_reduce" in failure.what
    assert "Watchdog caught collective operation timeout" in failure.traceback
    assert list(project.path.glob("sweep/0/logs/nccl-0-rank*"))


LEAVING = {
    "returns": ("dist_runtime.init(); step(0)", "return", "step(1)", {}),
    "destroys its group first": slow("dist_runtime.init(); step(0)", "return dist.destroy_process_group()", "step(1)", {}),
    "is stuck destroying it": slow(
        "dist_runtime.init(); step(0)", "dist.destroy_process_group()", "step(1)", {"GPU_LAB_NCCL_DESTROY_HANG": "1"},
    ),
    "before NCCL has started": slow("torch.cuda.set_device(RANK); dist.init_process_group('nccl')", "return", "step(0)", {}),
    "owes a message": ("dist_runtime.init()", "return", "x = torch.ones(1, device='cuda'); dist.recv(x, 1); x.item()", {}),
}  # fmt: skip


@pytest.mark.parametrize(("start", "leave", "wait", "env"), LEAVING.values(), ids=LEAVING)
def test_a_wait_for_a_rank_that_has_left_ends_the_run(project, start, leave, wait, env):
    project.app(f"{start}\nif RANK == 1:\n    {leave}\n{wait}", top=TOP)
    project.sweep(f"{TWO} max_restarts=3", **env).fails()
    (attempt,) = project.status().attempts
    assert attempt.failure.rank == 1
    assert f"and left rank 0 waiting in {'recv' if 'recv' in wait else 'all_reduce'}" in attempt.failure.what
    project.assert_no_process_left()


def test_a_rank_0_that_evaluates_alone_is_left_alone_and_so_are_those_who_wait_for_it(project):
    project.app(
        top=TOP,
        body="""
            dist_runtime.init()
            step(0)
            if RANK == 0:
                time.sleep(45)  # longer than a wait for a rank that has left may last
            total = torch.ones(1, device="cuda")
            dist.all_reduce(total)
            return total.item() if RANK < 2 else None  # rank 2 has joined, and returns at once
        """,
    )
    project.sweep("gpus_per_node=3").succeeds()
    assert (endings(project), project.values()) == (["completed"], [3])


@pytest.mark.slow
def test_ranks_that_go_on_in_a_group_of_their_own_are_left_alone(project):
    project.app(
        top=TOP,
        decorator="@dist_runtime.distributed",
        body="""
            evaluators, pair = dist.new_group([0, 1]), dist.new_group([1, 2])
            if RANK != 1:
                message = dist.P2POp(dist.isend if RANK == 0 else dist.irecv, torch.ones(1, device="cuda"), 2 - RANK)
                dist.batch_isend_irecv([message])[0].wait()
            for _ in range(30 if RANK else 0):  # these push all else out of the flight recorder
                dist.all_reduce(torch.ones(1, device="cuda"), group=pair)
            if RANK == 0:
                time.sleep(45)
            if RANK < 2:
                dist.barrier(evaluators)
        """,
    )
    project.sweep("gpus_per_node=3", TORCH_FR_BUFFER_SIZE="20").succeeds()
    assert endings(project) == ["completed"]


def test_an_exception_that_is_stuck_in_its_finally_is_the_cause(project):
    project.app(
        top=TOP,
        body="""
            dist_runtime.init()
            try:
                step(0)
                if (ATTEMPT, RANK) == (0, 1):
                    os.environ["GPU_LAB_NCCL_DESTROY_HANG"] = "1"
                    raise OSError("flaky disk")
                step(1)
            finally:
                dist.destroy_process_group()
        """,
    )
    project.sweep(f"{TWO} max_restarts=1").succeeds()
    failure = project.status().attempts[0].failure
    assert (endings(project), failure.rank, failure.what) == (
        ["crash", "completed"],
        1,
        "raised OSError: flaky disk",
    )
