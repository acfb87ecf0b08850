"""Installed as users install it, into an environment that borrows only the dependencies from this one.

The frameworks are not among them.
"""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support import ROOT, slow

pytestmark = pytest.mark.install

PIP = ["-m", "pip", "--quiet", "--isolated"]
OPTIONAL = ("lightning", "pytorch_lightning", "transformers", "accelerate", "wandb", "tensorboard")
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


@pytest.mark.parametrize("how", ["wheel", slow("git"), slow("editable")])
def test_the_plugin_is_found_and_the_example_runs(project, how):
    source, env = project.path / "source", project.path / "env"
    for name in ("dist_runtime", "hydra_plugins"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    shutil.copytree(ROOT / "example_app", project.path / "mine")
    venv.create(env, symlinks=True)
    (packages,) = env.glob("lib/*/site-packages")
    (packages / "zz_borrowed.pth").write_text(str(borrowed := project.path / "borrowed"))
    borrowed.mkdir()
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not path.name.startswith(OPTIONAL):
            (borrowed / path.name).symlink_to(path)
    python = env / "bin/python"

    if how == "wheel":
        subprocess.run([sys.executable, *PIP, "wheel", *OFFLINE, "-w", project.path, source], check=True)
        target = list(project.path.glob("*.whl"))
    elif how == "git":
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
            subprocess.run([*git, *words], check=True)
        target = [f"git+{source.as_uri()}"]
    else:
        target = ["-e", source]
    subprocess.run([python, *PIP, "install", "--ignore-installed", *OFFLINE, *target], check=True)

    home = (
        project.start(python, "-c", "import dist_runtime; print(*dist_runtime.__path__)").succeeds().strip()
    )
    assert home == str((source if how == "editable" else packages) / "dist_runtime")
    assert (project.path / home / "py.typed").exists()
    project.start(python, "mine/train.py", *project.sweep_arguments("", "epochs=3")).succeeds()
    assert project.values()[0] > 0.8
    for name in ("lightning", "transformers"):
        asked = project.start(python, "-c", f"import dist_runtime; dist_runtime.integrations.{name}")
        assert f"ResumeCallback needs {name.title()}" in asked.fails()
