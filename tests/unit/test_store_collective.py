"""What a rank raises when rank 0, which hosts the store, has left before the answer is read."""

import pytest
import torch.distributed as dist

from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint.collective import StoreCollective


class StoreThatGoes:
    def __getattr__(self, name):
        return getattr(dist.HashStore(), name)

    def get(self, key):
        raise dist.DistNetworkError("Connection reset by peer")


def restore_on_rank_1(each):
    StoreCollective(StoreThatGoes(), 1, 2).together("Restoring", each, len, int)


def test_a_rank_that_has_failed_keeps_its_own_cause():
    fault = RuntimeError("uncorrectable ECC error")

    def fail():
        raise fault

    with pytest.raises(CheckpointError, match=r"Restoring failed on rank 1: .*ECC") as raised:
        restore_on_rank_1(fail)
    assert raised.value.__cause__ is fault


def test_a_healthy_rank_reports_the_lost_connection():
    with pytest.raises(dist.DistNetworkError):
        restore_on_rank_1(lambda: None)
