"""Lightning apps that know nothing of us."""

import pytest

from support.interruptions import endings

MODEL = """
    def make_model(pl, on_step):
        import torch

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(2, 1)

            def training_step(self, batch):
                on_step(self)
                return self.net(batch).sum()

            test_step = training_step

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

            def train_dataloader(self):
                return torch.utils.data.DataLoader(torch.ones(16, 2))

            test_dataloader = train_dataloader

        return Model()

    QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
"""


def test_trainer_and_fabric_run_on_the_launchers_ranks_or_say_why_not(cluster):
    cluster.app(
        top=MODEL,
        body="""
            import lightning, psutil, pytorch_lightning
            from lightning.pytorch.plugins.environments import SLURMEnvironment
            from lightning.pytorch.strategies import DDPStrategy

            def fit(pl=lightning, how="fit", **given):
                seen = set()
                note = lambda model: seen.add((model.global_rank, model.trainer.world_size, len(psutil.Process().children())))
                getattr(pl.Trainer(**QUIET, **given), how)(make_model(pl, note))
                return list(*seen)

            def fabric(**given):
                made = lightning.Fabric(**given)
                made.launch()
                return [made.global_rank, made.all_reduce(1, reduce_op="sum").item()]

            def refusal(start, **given):
                try:
                    start(**given)
                except RuntimeError as error:
                    return str(error)

            report(
                trains=[fit(num_nodes=1), fit(pytorch_lightning, devices=2), fit(strategy="ddp_spawn", plugins=SLURMEnvironment())],
                tests_alone=fit(how="test", devices=1, num_nodes=1),
                fabric=fabric(),
                refused=[
                    refusal(fit, devices=1),
                    refusal(fit, devices=4, num_nodes=1),
                    refusal(fit, strategy=DDPStrategy(cluster_environment=SLURMEnvironment())),
                    refusal(fabric, devices=1),
                ],
                spawning=refusal(fit, strategy=DDPStrategy(start_method="spawn")),
            )
        """,
    )
    cluster.sweep("nodes=2 ranks_per_node=2").succeeds()
    assert len(cluster.reports()) == 4
    for rank, row in enumerate(cluster.reports()):
        assert (row["trains"], row["tests_alone"], row["fabric"]) == (
            [[rank, 4, 0]] * 3,
            [0, 1, 0],
            [rank, 4],
        )
        assert ["Give Lightning devices=2 and num_nodes=2" in str(text) for text in row["refused"]] == [
            True
        ] * 4
        assert "would start processes in every rank" in row["spawning"]


@pytest.mark.slow
def test_sigterm_to_one_rank_neither_completes_the_run_nor_hangs_it(project):
    project.app(
        top=MODEL,
        body="""
            import lightning

            def on_step(model):
                if (os.environ["TORCHELASTIC_RESTART_COUNT"], RANK, model.global_step) == ("0", 1, 3):
                    os.kill(os.getpid(), signal.SIGTERM)
                if (os.environ["TORCHELASTIC_RESTART_COUNT"], RANK, model.global_step) == ("0", 1, 6):
                    wait_for_file("never")

            trainer = lightning.Trainer(**QUIET)
            trainer.fit(make_model(lightning, on_step))
            return trainer.global_step
        """,
    )
    project.sweep("ranks_per_node=2").succeeds()
    assert (project.values(), endings(project)) == ([8], ["crash", "completed"])


def test_a_preloaded_lightning_knows_each_rank(project):
    project.app(
        top="was_imported = 'lightning' in sys.modules",
        body="""
            from lightning.pytorch.utilities import rank_zero_only
            from torchmetrics.utilities import prints

            report(seen=[was_imported, rank_zero_only(lambda: "main")(), prints.rank_zero_only.rank])
        """,
    )
    project.sweep("ranks_per_node=2 preload=[lightning]").succeeds()
    assert [row["seen"] for row in project.reports()] == [[True, "main", 0], [True, None, 1]]
