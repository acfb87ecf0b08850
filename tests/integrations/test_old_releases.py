"""Frameworks that are older than the callbacks take."""

import subprocess
import sys

import pytest

from support.ranks import run_ranks


@pytest.mark.parametrize(
    ("name", "found", "oldest"),
    [("lightning", "2.3.3", "2.4"), ("transformers", "4.45.2", "4.46")],
)
def test_a_callback_says_so_when_it_is_made(tmp_path, name, found, oldest):
    def run():
        import dist_runtime

        callback = getattr(dist_runtime.integrations, name).ResumeCallback
        for framework in callback._frameworks:
            framework.__version__ = found
        callback()

    assert f"needs {name} {oldest} or later, but this is {found}" in str(run_ranks(1, tmp_path, run)[0].error)


def test_a_lightning_without_what_we_patch_still_imports(project):
    for module in ("trainer/trainer", "trainer/connectors/signal_connector", "accelerators/cuda"):
        project.write(f"old/pytorch_lightning/{module}.py", "")
    project.write(
        "old/pytorch_lightning/__init__.py",
        "from .trainer import trainer\nfrom .trainer.connectors import signal_connector\nfrom .accelerators import cuda",
    )
    project.app(
        "sys.path.insert(0, str(HERE / 'old')); import pytorch_lightning; return pytorch_lightning.__file__"
    )
    project.sweep("preload=false").succeeds()
    assert project.values() == [str(project.path / "old/pytorch_lightning/__init__.py")]


@pytest.mark.install
@pytest.mark.parametrize("version", ["1.9.5", "2.0.9"])
@pytest.mark.slow
def test_an_unchanged_app_trains_on_an_old_lightning(project, version):
    old = project.path / "old"
    wanted = [f"pytorch-lightning=={version}", "setuptools<81"]  # it imports pkg_resources
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", old, *wanted], check=True
    )
    project.app("""
        sys.path.insert(0, str(HERE / "old"))
        import pytorch_lightning as pl, torch

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(2, 1)

            def training_step(self, batch, index):
                return self.net(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = pl.Trainer(logger=False, enable_checkpointing=False, max_epochs=1)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 2)))
        return pl.__version__, trainer.world_size, trainer.global_step
    """)
    project.sweep("ranks_per_node=2 snapshot=false").succeeds()
    assert project.values() == [[version, 2, 8]]
