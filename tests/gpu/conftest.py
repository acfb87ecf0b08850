import pytest
import torch

from support.gpus import IS_STAND_IN


@pytest.fixture(scope="session", autouse=True)
def gpus():
    """How many there are."""
    if not (count := torch.cuda.device_count()):
        pytest.skip("needs a CUDA device; scripts/test-gpu-lab has stand-ins")
    return count


@pytest.fixture(autouse=True)
def gpu_log(tmp_path_factory, monkeypatch):
    """On the stand-in, gives each test GPUs of its own, and the log of what was done with them."""
    folder = tmp_path_factory.mktemp("gpus")
    log = folder / "log"
    log.touch()
    monkeypatch.setenv("GPU_LAB_LOG", str(log))
    monkeypatch.setenv("GPU_LAB_MEETINGS", str(folder))
    yield log
    assert "kernel skipped" not in log.read_text()
    assert "call after fork" not in log.read_text()


@pytest.fixture
def stand_in():
    if not IS_STAND_IN:
        pytest.skip("needs the stand-in GPUs: scripts/test-gpu-lab")


@pytest.fixture
def real_gpu():
    if IS_STAND_IN:
        pytest.skip("needs a real GPU: scripts/test-gpu")
