import contextlib
import os
import signal

import pytest

from support import ROOT
from support.lab import Lab, why_unavailable
from support.project import Project

# A shell starts its background commands deaf to Ctrl-C, and the apps under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The lab's nodes have more CPUs on paper than the machine has, and OpenMP's idle threads would spin on them.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["WANDB_MODE"] = "offline"
# torch looks up the name of every peer, loopback too. That would leave the machine, and can stall for seconds.
os.environ["RES_OPTIONS"] = "attempts:0"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests/gpu"):
            item.add_marker(pytest.mark.gpu)
        if "lab_is_available" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)


@pytest.fixture(autouse=True)
def dns_for_downloads(request, monkeypatch):
    if any(map(request.node.get_closest_marker, ["download", "install"])):
        monkeypatch.delenv("RES_OPTIONS")


@pytest.fixture
def project(tmp_path):
    """A user's folder whose sweeps run with dist_local."""
    with contextlib.closing(Project(tmp_path)) as project:
        yield project


@pytest.fixture(scope="session")
def lab_is_available():
    if why := why_unavailable():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why)


@pytest.fixture(scope="session")
def lab(lab_is_available):
    with Lab() as lab:
        yield lab


@pytest.fixture
def cluster(lab, tmp_path):
    """A user's folder on the login node of the shared lab."""
    with contextlib.closing(Project(tmp_path, "dist_slurm", lab.prefix)) as project:
        yield project
    lab.empty_queue()


@pytest.fixture
def own_cluster(lab_is_available, tmp_path):
    """Makes a lab and a folder for a test that changes the site or damages it."""
    with contextlib.ExitStack() as stack:

        def make(*options, path=tmp_path):
            lab = stack.enter_context(Lab(*options))
            return lab, stack.enter_context(contextlib.closing(Project(path, "dist_slurm", lab.prefix)))

        yield make
