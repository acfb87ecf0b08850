import hydra
import pytest

from support import slow
from support.project import NO_TORCH

COUNTS_COMPOSITIONS = """
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    compose = ConfigLoaderImpl.load_sweep_config
    ConfigLoaderImpl.load_sweep_config = lambda *args, **kwargs: report(composed=True) or compose(*args, **kwargs)
"""


@pytest.mark.parametrize(("keys", "to_plan"), [("", 1), ("ranks_per_node=${x}", 3)])
def test_runs_are_composed_again_only_if_something_can_vary(project, keys, to_plan):
    project.app("pass", top=COUNTS_COMPOSITIONS, config="x: 1")
    project.sweep(f"{keys} runs_per_job=3 {NO_TORCH}", "x=1,1,1").succeeds()
    assert len(project.reports(composed=True)) == 1 + to_plan
    assert sorted(path.name for path in project.path.glob("sweep/[0-9]*")) == ["0", "1", "2"]


@pytest.mark.parametrize(
    "text", [slow("size: N"), "hydra: {launcher: {ranks_per_node: N}}"], ids=["through a key", "directly"]
)
def test_a_config_group_sets_launcher_keys_per_run(project, text):
    if "hydra" in text and not hydra.__version__.startswith("1.3"):
        pytest.skip("Hydra 1.4 itself refuses this")
    launcher = "{launcher: {ranks_per_node: '${size}'}}"
    project.app(
        "return os.environ['WORLD_SIZE']",
        config=f"{{defaults: [_self_, {{model: small}}], x: 0, size: 9, hydra: {launcher}}}",
    )
    for name, ranks in (("small", "1"), ("large", "2")):
        project.write(f"model/{name}.yaml", f"# @package _global_\n{text.replace('N', ranks)}")
    output = project.sweep(NO_TORCH, "x=1,2", "model=small,large").succeeds()
    assert project.values() == ["1", "2", "1", "2"]
    assert output.count("Layout of 2 runs") == 2


def test_a_warning_where_hydra_stops_at_a_failed_batch(project):
    project.app("assert cfg.x != 2")
    output = project.sweep(NO_TORCH, "x=0,1,2,3,4", "hydra.sweeper.max_batch_size=2").fails()
    assert "later batches are not submitted" in output
    assert project.states() == ["completed", "completed", "failed", "completed"]


def test_many_short_runs_share_one_fork_server_and_get_fresh_ranks(project):
    project.app("report(template=os.getppid(), pid=os.getpid()); assert cfg.x != 1; return cfg.x")
    project.sweep(f"runs_per_job=3 {NO_TORCH}", "x=0,1,2,3").fails()
    assert [row["status"] for row in project.returns()] == ["COMPLETED", "FAILED", "COMPLETED", "COMPLETED"]
    assert [len({row[key] for row in project.reports()}) for key in ("template", "pid")] == [2, 4]
