"""`init()` and plain `init_process_group()` in each way of starting that needs no cluster."""

import pytest

from support import slow
from support.project import TORCHRUN
from support.ranks import values_of
from support.worlds import JOINS, assert_world


def test_dist_local(project):
    project.app(JOINS)
    project.sweep("ranks_per_node=3").succeeds()
    assert_world(project.reports(), nodes=1, per_node=3)
    assert project.reports()[0]["output_dir"] == str(project.path / "sweep/0")


@pytest.mark.parametrize(
    "decorator", ["", slow("@dist_runtime.distributed(timeout_s=200)")], ids=["init", "decorator"]
)
def test_several_runs_in_one_plain_python(project, decorator):
    project.app(
        JOINS,
        decorator=decorator,
        start="main()\nreport(up=sys.modules['torch.distributed'].is_initialized())",
    )
    project.python("app.py", "-m", "x=1,2").succeeds()
    for x in (1, 2):
        assert_world(project.reports(x=x), nodes=1, per_node=1)
    assert project.reports(x=1)[0]["run_id"] != project.reports(x=2)[0]["run_id"]
    assert project.reports(up=not decorator)


@pytest.mark.slow
def test_several_runs_under_torchrun(project):
    logs = "\n    import logging; logging.getLogger().info('hello from %d', RANK)\n    return total"
    project.app(JOINS.replace("\n    return total", logs), decorator="@dist_runtime.distributed")
    project.python(*TORCHRUN, "--", "app.py", "--multirun", "x=1,2", "hydra.sweep.dir=sweep").succeeds()
    for x in (1, 2):
        assert_world(project.reports(x=x), nodes=1, per_node=2)
    assert "hello from 1" in (project.path / "sweep/1/logs/rank1.log").read_text()
    assert "hello from 1" not in (project.path / "sweep/1/app.log").read_text()


@pytest.mark.slow
def test_the_stock_local_launcher(project):
    project.app(JOINS)
    project.sweep("tasks_per_node=2", "hydra/launcher=submitit_local").succeeds()
    assert_world(project.reports(), nodes=1, per_node=2)
    assert not list(project.path.glob(".dist-runtime-*"))


@pytest.mark.parametrize("preload", ["true", slow("false")])
def test_plain_groups_made_again_with_one_rank_late_and_on_the_apps_own_port(project, preload):
    project.app("""
        import torch, torch.distributed as dist
        from dist_runtime.system.network import reserve_port
        totals = []
        for late in (None, 0, 1, None):
            if RANK == late:
                time.sleep(1)  # being late is the case under test
            dist.init_process_group("gloo")
            total = torch.tensor([RANK + 1])
            dist.all_reduce(total)
            totals.append(total.item())
            if late == 1:
                own = reserve_port()
                port = [own.number]
                dist.broadcast_object_list(port)
                os.environ["MASTER_PORT"] = str(port[0])
            dist.destroy_process_group()
        return totals
    """)
    project.sweep(f"ranks_per_node=2 preload={preload}").succeeds()
    assert project.values() == [[3, 3, 3, 3]]


def test_init_adopts_a_group_that_the_app_made(project):
    project.app("\n    import torch; torch.distributed.init_process_group()" + JOINS)
    project.sweep("ranks_per_node=2").succeeds()
    assert_world(project.reports(), nodes=1, per_node=2)


@pytest.mark.slow
def test_an_app_that_spawns_its_own_workers(project):
    project.app(
        top="""
            import torch, torch.distributed as dist

            def worker(index):
                dist.init_process_group("gloo", rank=index, world_size=2)
                total = torch.tensor([index + 1])
                dist.all_reduce(total)
                report(total=total.item())
                dist.destroy_process_group()
        """,
        body="torch.multiprocessing.spawn(worker, nprocs=2)",
    )
    project.sweep("ranks_per_node=1").succeeds()
    assert len(project.reports(total=3)) == 2


def test_a_rank_that_never_joins_is_named(project):
    project.app("time.sleep(1000) if RANK == 1 else dist_runtime.init(timeout_s=1)")
    assert (
        "Ranks [1] did not call init() within 1 s" in project.sweep("ranks_per_node=2 max_restarts=0").fails()
    )


def test_our_launcher_without_multirun_is_caught(project):
    project.app(JOINS)
    output = project.python("app.py", "hydra/launcher=dist_slurm").fails()
    assert "hydra/launcher=dist_slurm has no effect without -m" in output
    assert not project.reports()


@pytest.mark.slow
def test_a_launcher_in_the_config_still_allows_a_plain_run(project):
    project.app(JOINS, config="{defaults: [_self_, {override hydra/launcher: dist_slurm}], x: 0}")
    assert (
        "The config chooses a launcher, which has no effect without -m" in project.python("app.py").succeeds()
    )
    assert_world(project.reports(), nodes=1, per_node=1)
    assert "has no effect without -m" in project.python("app.py", "hydra.launcher.nodes=2").fails()


def test_the_decorator_above_hydra_main_is_caught():
    import hydra

    import dist_runtime

    with pytest.raises(TypeError, match="Put it below"):
        dist_runtime.distributed(hydra.main(version_base="1.3")(lambda cfg: None))


def test_the_backend_for_both_kinds_of_tensor_also_runs_on_cpus(tmp_path):
    def run():
        import torch.distributed as dist

        import dist_runtime

        dist_runtime.init(backend="cpu:gloo,cuda:nccl")
        return dist.get_backend()

    assert values_of(2, tmp_path, run) == ["gloo", "gloo"]
