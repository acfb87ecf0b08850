"""What we patch is checked first, and no string that names a module of ours outlives a move."""

import importlib.util
import re

import pytest
import torch

from dist_runtime.compat import guards, internals
from dist_runtime.compat.guards import Internal
from dist_runtime.errors import StartupError
from support import ROOT
from support.ranks import values_of


def test_all_that_we_patch_is_as_we_know_it_here(tmp_path):
    assert values_of(1, tmp_path, lambda: list(internals.problems())) == [[]]


@pytest.mark.parametrize(
    ("internal", "words"),
    [
        (Internal("torch.gone", "f", "a test"), "has no torch.gone.f"),
        (Internal("torch.nn", "Linear.gone", "a test"), "has no torch.nn.Linear.gone"),
        (Internal("torch.nn", "Linear", "a test", ("gone",)), "has changed the arguments of torch.nn.Linear"),
    ],
)
def test_a_change_is_refused_with_the_versions_found_and_tested(internal, words):
    with pytest.raises(StartupError) as raised:
        guards.check(internals.CREATE_STORE, internal)
    assert f"torch {torch.__version__} {words}" in str(raised.value)
    assert "tested with torch 2.4 to" in str(raised.value)


def test_what_is_optional_is_done_without(caplog):
    assert not guards.check(Internal("weakref", "gone", "a quick exit", is_optional=True))
    assert "Going on without it" in caplog.text


def test_a_hydra_that_has_changed_is_refused_before_anything_is_submitted(project):
    project.app("pass", top="import hydra._internal.callbacks as module; module.Callbacks = lambda: None")
    output = project.sweep().fails()
    assert "has changed the arguments of hydra._internal.callbacks.Callbacks" in output
    assert not (project.path / "sweep/.dist").exists()


def test_the_architecture_page_lists_them_all():
    page = (ROOT / "docs/architecture.md").read_text()
    assert [each.name for each in internals.ALL if f"`{each.name}`" not in page] == []


def test_strings_that_name_our_modules_and_files_lead_somewhere():
    source = "".join(
        path.read_text() for top in ("dist_runtime", "hydra_plugins") for path in (ROOT / top).rglob("*.py")
    )
    modules = set(re.findall(r'"(dist_runtime(?:\.\w+)+)"', source))
    assert len(modules) >= 5
    assert [name for name in modules if importlib.util.find_spec(name) is None] == []
    paths = re.findall(r'dist_runtime/(\w+/(?:\w+\.py)?)"', source)
    assert len(paths) >= 2
    assert [path for path in paths if not (ROOT / "dist_runtime" / path).exists()] == []
