import dataclasses

import dist_runtime
from dist_runtime.sweep.plan.settings import Settings
from hydra_plugins.hydra_dist_launcher.config import DistSearchConf
from support import ROOT


def test_every_launcher_key_is_documented():
    page = (ROOT / "docs/launcher.md").read_text()
    keys = {field.name for field in dataclasses.fields(Settings)} - {"_target_"}
    assert {key for key in keys if f"`{key}`" not in page} == set()


def test_every_public_name_is_documented():
    headings = "".join(line for line in (ROOT / "docs/api.md").open() if line.startswith("## "))
    assert [name for name in dist_runtime.__all__ if name not in headings] == []


def test_every_key_of_the_search_is_documented():
    page = (ROOT / "docs/search.md").read_text()
    keys = {field.name for field in dataclasses.fields(DistSearchConf) if not field.name.startswith("_")}
    assert {key for key in keys if f"`{key}" not in page} == set()
