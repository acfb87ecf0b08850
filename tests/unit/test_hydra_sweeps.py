import dataclasses
import inspect

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, RunMode
from omegaconf import OmegaConf

from dist_runtime.compat import hydra_sweeps


@dataclasses.dataclass
class Optimizer:
    lr: float = 0.1


ConfigStore.instance().store("typed", Optimizer, group="optimizer_under_test", package="optimizer")


class OnlyValidates(Sweeper):
    setup = sweep = None


@pytest.fixture
def sweeper(tmp_path, hydra_restore_singletons):  # the version base outlives `initialize_config_dir`
    files = {
        "conf/config.yaml": "{defaults: [_self_, {model: small}, {optimizer_under_test: typed}], x: PATH, "
        f"sizes: [1, 2], hydra: {{searchpath: ['file://{tmp_path}/library']}}}}",
        "conf/model/small.yaml": "width: 1",
        "conf/model/deep.yaml": "depth: 2",
        "library/experiment/one.yaml": "a: 1",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    hydra_sweeps.speed_up_validation()
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(tmp_path / "conf"), version_base="1.3"):
        sweeper, loader = OnlyValidates(), GlobalHydra.instance().config_loader()
        sweeper.hydra_context = HydraContext(loader, callbacks=None)
        sweeper.config = loader.load_configuration("config", [], RunMode.MULTIRUN)
        yield sweeper


def test_choices_are_told_from_plain_values(sweeper):
    choices = hydra_sweeps.Choices(sweeper.hydra_context.config_loader, sweeper.config)
    chosen = ("model=deep", "+model@other=small", "~model", "+experiment=one", "hydra.job.name=a")
    assert choices.among(["x=1", *chosen, "model.width=2", "+y=model"]) == chosen


def test_an_alias_counts_as_a_choice(sweeper):
    OmegaConf.update(sweeper.config, "hydra.aliases", {"m, net": "model"}, force_add=True)
    choices = hydra_sweeps.Choices(sweeper.hydra_context.config_loader, sweeper.config)
    assert choices.among(["x=1", "net=deep"]) == ("net=deep",)


def test_legal_runs_are_composed_once_for_each_choice(sweeper, monkeypatch):
    loader, composed = sweeper.hydra_context.config_loader, []
    compose = loader.load_sweep_config

    def counting(master_config, sweep_overrides):
        composed.append(sweep_overrides)
        return compose(master_config, sweep_overrides)

    monkeypatch.setattr(loader, "load_sweep_config", counting)
    values = [["x=1", "+y=1"], ["+y=2", "y=3"], ["~x"], ["++x={a:1}"], ["sizes.1=5", "optimizer.lr=1e-3"]]
    sweeper.validate_batch_is_legal(
        [[model, *each] for each in values for model in ("model=small", "model=deep")]
    )
    assert composed == [["model=small"], ["model=deep"]]


@pytest.mark.parametrize(
    "overrides",
    [
        "typo=1",
        "y=2",  # which only an earlier run adds
        "+x=1",
        "~x=5",
        "x=1,2",
        "x=[",
        "x@package=1",
        "sizes.2=1",
        "optimizer.lr=fast",
        "model=huge",
        "model=deep model.width=2",
        "+experiment=two",
        "hydra.typo=1",
        "+tag=${hydra.runtime.choices.model} ~tag=small",
    ],
)
def test_the_error_is_hydras_own_for_the_first_bad_run(sweeper, overrides):
    batch = [["+y=1"], ["model=deep"], overrides.split(), ["another_typo=1"], ["model=missing"]]
    with pytest.raises(hydra.errors.HydraException) as unpatched:
        inspect.unwrap(Sweeper.validate_batch_is_legal)(sweeper, batch[2:3])
    with pytest.raises(type(unpatched.value)) as patched:
        sweeper.validate_batch_is_legal(batch)
    assert str(patched.value) == str(unpatched.value)


def test_a_plain_value_that_hydra_reads_as_it_composes_is_checked_for_every_run(sweeper):
    batch = [["hydra.job.env_copy=[${x}]", "x=PATH"], ["hydra.job.env_copy=[${x}]", "x=NOT_SET"]]
    with pytest.raises(KeyError, match="NOT_SET"):
        sweeper.validate_batch_is_legal(batch)


def test_a_dict_under_a_groups_name_is_left_to_hydra(sweeper):
    refusal = hydra.errors.HydraException if hydra.__version__.startswith("1.3") else ValueError
    with pytest.raises(refusal, match="delet"):
        sweeper.validate_batch_is_legal([["model.width=2", "~model={width:1}"]])
