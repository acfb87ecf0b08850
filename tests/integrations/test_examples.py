"""Each example, by the command that example_app/README.md gives for it."""

import pytest
from omegaconf import OmegaConf

from dist_runtime import load_results
from support import EXAMPLE

EXAMPLES = EXAMPLE.parent


@pytest.mark.slow
def test_lightning(project):
    project.sweep("ranks_per_node=2", "epochs=3", app=EXAMPLES / "train_lightning.py").succeeds()
    assert project.values()[0] > 0.85
    assert project.status().attempts[0].steps.last == 3 * 23


@pytest.mark.slow
def test_fsdp_and_an_evaluation_grid_over_its_checkpoints_in_one_allocation(cluster):
    training = ("hydra/launcher=dist_local", "epochs=3", "lr=0,1e-2")
    cluster.sweep("ranks_per_node=2", *training, app=EXAMPLES / "train_fsdp.py").succeeds()
    grid = ("run=sweep/0,sweep/1", "noise=0,1", "hydra.sweep.dir=grid")
    cluster.sweep("", *grid, app=EXAMPLES / "score.py").succeeds()
    untrained, trained, clean_untrained, _, clean, noisy = cluster.values()
    assert (clean_untrained, clean) == (untrained, trained)
    assert untrained < 0.3 < noisy < 0.85 < clean
    assert len({run["job_id"] for run in cluster.runs("grid")}) == 1


@pytest.mark.slow
def test_a_search_with_the_site_preset(lab, cluster):
    smaller = [
        "epochs=2",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.seed=0",
        "hydra.launcher.gpus_per_node=1",
        "hydra.launcher.device=cpu",
    ]
    search = [EXAMPLE, "--config-name", "search", "-m", "hydra/launcher=my_site", "hydra.sweep.dir=sweep"]
    cluster.python(*search, *smaller, MY_PARTITION="grace").succeeds()
    runs = cluster.runs()
    best = OmegaConf.load(cluster.path / "sweep/optimization_results.yaml")
    assert best.best_value == max(run["result"] for run in runs) > 0.5
    assert [lab.job(runs[0]["job_id"], field) for field in ("Partition", "NumCPUs")] == ["grace", "8"]


@pytest.mark.slow
def test_seeds_side_by_side(project):
    project.python(EXAMPLE, "--config-name", "seeds", "-m", "epochs=2", "hydra.sweep.dir=sweep").succeeds()
    rows = load_results(project.path / "sweep")
    assert [row["seed"] for row in rows if row["result"] == row["val/accuracy"] > 0.8] == list(range(12))


@pytest.mark.download
@pytest.mark.slow
def test_fine_tuning_lowers_the_loss_of_a_pretrained_model(project):
    small = ("block_size=32", "held_out=8", "trainer.max_steps=4", "trainer.per_device_train_batch_size=2")
    project.write("text.txt", "The launcher requeues the job, and the run goes on from its last step. " * 60)
    rates = "trainer.learning_rate=0,1e-4"
    project.sweep("runs_per_job=2", *small, "text=text.txt", rates, app=EXAMPLES / "finetune.py").succeeds()
    pretrained, tuned = project.values()
    assert tuned < 0.8 * pretrained < 5
    assert (project.path / "sweep/1/trainer/model.safetensors").exists()
