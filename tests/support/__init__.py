import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "example_app" / "train.py"


def slow(*values):
    """A case of a parametrized test that is only a further variant, and that CI leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def wait_for(condition, what, timeout_s=180):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value
