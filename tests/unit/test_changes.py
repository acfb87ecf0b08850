"""What `resume --set` makes of a run's overrides."""

import pytest

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Run
from dist_runtime.sweep.changes import changed


@pytest.fixture
def apply(tmp_path):
    (tmp_path / ".hydra").mkdir()
    (tmp_path / ".hydra/config.yaml").write_text("{x: 1, y: 1, none: null, model: {a: 1}}")
    (tmp_path / ".hydra/hydra.yaml").write_text("hydra: {runtime: {choices: {}}}")
    return lambda before, change: changed(Run(0, before, "", "", {}, []), [change], tmp_path).overrides


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        (["x=1", "y=1"], "x=2", ["x=2", "y=1"]),
        (["x=1"], "++x=2", ["x=2"]),
        (["+y=1"], "y=2", ["+y=2"]),
        (["+y=1"], "+y=2", ["+y=2"]),
        (["~x"], "x=2", ["x=2"]),
        (["x=1"], "+z=2", ["x=1", "+z=2"]),
        ([], "+none=2", ["+none=2"]),
        ([], "+model={b:2}", ["+model={b:2}"]),
        (["x=1"], "~x", ["~x"]),
        (["+y=1", "x=1"], "~y", ["x=1"]),
    ],
)
def test_a_change_replaces_the_runs_own_override_however_either_is_marked(apply, before, change, after):
    assert apply(before, change) == after


@pytest.mark.parametrize(("change", "cure"), [("+x=2", "--set x="), ("z=2", r"--set \+z=")])
def test_a_change_for_which_hydra_would_fail_the_run_is_refused(apply, change, cure):
    with pytest.raises(UsageError, match=cure):
        apply([], change)
