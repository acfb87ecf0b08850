"""The job is the one that was asked for, by a preset for the stock launcher or by sbatch's variables."""

import pytest

from support import wait_for
from support.project import NO_TORCH

STOCK = "_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher"
OURS = "_target_: hydra_plugins.hydra_dist_launcher.launcher.DistSlurmLauncher"


@pytest.mark.parametrize("head", [f"defaults: [dist_slurm]\n{STOCK}", f"{OURS}\ndry_run: false"])
def test_a_preset_with_the_wrong_target_or_no_defaults(cluster, head):
    cluster.app("return os.environ['SLURM_JOB_PARTITION']")
    cluster.write(
        "hydra/launcher/mine.yaml", f"{head}\npartition: grace\npreload: false\nadditional_parameters:"
    )
    cluster.sweep("", "hydra/launcher=mine").succeeds()
    assert cluster.values() == ["grace"]


def test_a_preset_under_the_stock_name_and_a_folder_that_cannot_be_made(cluster):
    cluster.app("pass")
    cluster.write("hydra/launcher/submitit_slurm.yaml", f"{STOCK}\ngres: gpu:1\ntimeout_min: 600\nnodes: 1")
    output = cluster.sweep("dry_run=true", "hydra.sweep.subdir=../app.py/0").fails()
    assert "so these jobs lack its timeout_min, gres. To use it, copy it to my_site.yaml" in output
    assert "cannot be made, since" in output


def test_keys_beat_variables_and_successors_keep_the_users_settings(lab, cluster):
    cluster.app("""
        import psutil
        report(cwd=os.getcwd(), note=os.environ.get("SLURM_NOTE"), folder=HydraConfig.get().runtime.output_dir)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            psutil.Process().parents()[1].kill()
            time.sleep(1000)
    """)
    cluster.write("work/here", "")
    variables = {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "0:20:00", "SLURM_NOTE": "mine"}
    setup = "hydra.launcher.setup=['cd work','export SLURM_CLUSTERS=a,b']"
    cluster.sweep(f"partition=grace {NO_TORCH}", setup, **variables).succeeds()
    jobs = [attempt.job_id for attempt in cluster.status().attempts]
    assert [[lab.job(job, field) for field in ("Partition", "TimeLimit")] for job in set(jobs)] == [
        ["grace", "20:00"]
    ] * 2
    expected = {"cwd": f"{cluster.path}/work", "note": "mine", "folder": f"{cluster.path}/sweep/0"}
    assert len(cluster.reports(**expected)) == 2


@pytest.mark.slow
def test_ranks_use_the_cpus_that_the_job_holds(own_cluster):
    partitions = [
        "PartitionName=whole Nodes=node01 OverSubscribe=EXCLUSIVE",
        "PartitionName=rich Nodes=ALL DefCpuPerGPU=6",
    ]
    _, project = own_cluster("--nodes", "2", *(word for each in partitions for word in ("--set", each)))
    project.app("return os.environ['OMP_NUM_THREADS']", config="x: main")
    output = project.sweep(
        f"partition=${{x}} gpus_per_node=4 device=cpu {NO_TORCH}", "x=whole,rich,main"
    ).succeeds()
    assert project.values() == ["8", "6", "1"]
    assert (
        output.count("only one CPU for each GPU")
        == output.count("Run #2 note: The job has only one CPU")
        == 1
    )


@pytest.mark.slow
def test_a_closed_account_is_refused_at_once(own_cluster):
    enforcing = "AccountingStorageEnforce=associations,limits,qos"
    lab, project = own_cluster("--nodes", "1", "--accounting", "--set", enforcing)
    lab.run("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=0")
    wait_for(lambda: "MaxSubmitJobs=0" in lab.run("scontrol", "show", "assoc_mgr"), "the limit")
    project.app("pass")
    for output in (
        *(project.sweep(keys, "x=1,2").fails() for keys in ("dry_run=true", "")),
        project.cli("doctor", "nodes=1").fails(),
    ):
        assert "closed or used up. Set hydra.launcher.account. Yours are: root." in output
