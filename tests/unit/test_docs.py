import dataclasses

import dist_runtime
from dist_runtime.sweep.plan.settings import Settings
from support import ROOT


def test_every_launcher_key_is_documented():
    page = (ROOT / "docs/launcher.md").read_text()
    keys = {field.name for field in dataclasses.fields(Settings)} - {"_target_"}
    assert {key for key in keys if f"`{key}`" not in page} == set()


def test_every_public_name_is_documented():
    headings = "".join(line for line in (ROOT / "docs/api.md").open() if line.startswith("## "))
    assert [name for name in dist_runtime.__all__ if name not in headings] == []
