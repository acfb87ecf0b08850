"""Hydra's own suites for launcher plugins."""

import pytest
from hydra.core.plugins import Plugins
from hydra.test_utils import launcher_common_tests as suites

# The suites restore Hydra's singletons after each test, and 1.4 registers the plugins' configs only once.
Plugins.instance()

# None of their tasks uses torch.
NO_TORCH = "hydra.launcher.preload=false"


@pytest.mark.parametrize(("launcher_name", "overrides"), [("dist_local", [NO_TORCH])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"), [("dist_local", [NO_TORCH, "hydra.sweeper.max_batch_size=2"])]
)
@pytest.mark.slow
class TestBatches(suites.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(
    ("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=dist_local", NO_TORCH])]
)
@pytest.mark.slow
class TestIntegration(suites.IntegrationTestSuite):
    pass
