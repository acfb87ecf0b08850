import pytest
import torch

from support import wait_for
from support.project import NO_TORCH


def test_the_real_traceback_is_shown_and_not_a_peers_reset(lab, cluster):
    cluster.app(
        decorator="@dist_runtime.distributed",
        body="""
            import torch.distributed as dist
            dist.barrier()
            if cfg.x == 1 and RANK == 3:
                dist.destroy_process_group()
                wait_until(lambda: list(HERE.glob("echo*")))
                raise ValueError("bad batch")
            try:
                dist.barrier()
            except RuntimeError:
                (HERE / f"echo{RANK}").touch()
                raise
            return "fine"
        """,
    )
    output = cluster.sweep("nodes=2 ranks_per_node=2 teardown=[true]", "x=1,2").fails()
    status = cluster.status(0)
    headline = f"rank 3 on {status.attempts[0].hosts[1]} raised ValueError: bad batch"
    for text in (output, (cluster.path / "sweep/0/logs/failure.log").read_text()):
        assert headline in text
        assert 'raise ValueError("bad batch")' in text
        assert "by peer" not in text
    assert cluster.values() == ["bad batch", "fine"]
    assert [lab.final_state(cluster.status(index).job_id) for index in (0, 1)] == ["FAILED", "COMPLETED"]
    cluster.assert_no_process_left()


def test_a_killed_rank_ends_the_ranks_on_other_nodes(lab, cluster):
    cluster.app("os.kill(os.getpid(), signal.SIGKILL) if RANK == 1 else time.sleep(1000)")
    assert "was killed by SIGKILL" in cluster.sweep(f"nodes=2 {NO_TORCH}").fails()
    assert lab.final_state(cluster.status().job_id) == "FAILED"
    cluster.assert_no_process_left()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_gpus_that_torch_cannot_use(lab, cluster):
    cluster.app("report()")
    output = cluster.sweep("gpus_per_node=2").fails()
    assert "has 2 GPUs to use, but torch" in output
    assert "hydra.launcher.device=cpu" in output
    assert not cluster.reports()
    assert lab.final_state(cluster.status().job_id) == "FAILED"


def test_a_job_that_dies_before_python_starts(cluster):
    cluster.app("pass")
    output = cluster.sweep("python=/no/such/python", "x=1,2").fails()
    assert "ended as FAILED and left no result" in output
    assert "/no/such/python" in output
    assert [row["status"] for row in cluster.returns()] == ["FAILED"] * 2


def test_a_job_whose_supervisor_is_killed(cluster):
    cluster.app("import psutil; psutil.Process().parents()[1].kill(); time.sleep(1000)")
    assert "was killed" in cluster.sweep(f"max_restarts=0 {NO_TORCH}").fails()
    cluster.assert_no_process_left()


def test_a_job_cancelled_while_pending(lab, cluster):
    cluster.app("pass")
    sweep = cluster.sweep("", "+hydra.launcher.additional_parameters.hold=true")
    lab.run("scancel", wait_for(lambda: lab.run("squeue", "-h", "-o", "%i"), "the job"))
    assert "Run #0 cancelled" in sweep.fails()


def test_a_controller_that_does_not_answer_is_waited_out(cluster):
    cluster.app("wait_for_file('asked'); return 5")
    cluster.write("bin/squeue", "#!/bin/sh\ntouch asked; echo Unable to contact >&2; exit 1").chmod(0o755)
    output = cluster.sweep(NO_TORCH, PATH=f"{cluster.path}/bin:{cluster.env['PATH']}").succeeds()
    assert "SLURM does not answer" in output
    assert cluster.values() == [5]
