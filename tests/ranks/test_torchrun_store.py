import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from dist_runtime import distributed, init
from support.ranks import values_of


def test_a_restart_that_torchruns_agents_count_differently(tmp_path):
    agent = dist.TCPStore("127.0.0.1", 0, None, True, timedelta(seconds=60), wait_for_workers=False)
    port = str(agent.port)

    def life(counts):
        count = str(counts[int(os.environ["RANK"])])
        os.environ.update(
            TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=port, TORCHELASTIC_RESTART_COUNT=count
        )
        rt, total = init(timeout_s=60), torch.ones(1)
        dist.all_reduce(total)
        return rt.attempt, total.item()

    for attempt, counts in enumerate([(0, 0, 0), (0, 1, 1), (1, 1, 0)]):
        assert values_of(3, tmp_path, lambda counts=counts: life(counts)) == [(attempt, 3)] * 3


def test_leaving_a_group_right_after_a_collective_never_hangs(tmp_path):
    def run():
        sys.setswitchinterval(60)  # so that gloo's thread still waits for the GIL as the group goes
        for _ in range(30):
            distributed(lambda: dist.all_reduce(torch.ones(1), async_op=True).wait())()
        return dist.is_initialized()

    assert values_of(2, tmp_path, run) == [False, False]
