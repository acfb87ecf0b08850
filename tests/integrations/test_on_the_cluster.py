"""Other people's trainers through a real preemption and a crash, on two nodes."""

import pytest

from support.interruptions import endings, preempt_run_1

TRAINER = """
    from support import {0}_training
    return {0}_training.train(on_step, every_steps=4)
"""
# As docs/frameworks.md has it.
ACCELERATE = """
    import torch
    from accelerate import Accelerator
    from support.training import digest, draw, make_net, seed

    accelerator = Accelerator()
    assert (accelerator.num_processes, accelerator.process_index) == (2, RANK)
    net = make_net()
    del net.never_used
    model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), lr=0.01))
    seed(RANK)

    folder = dist_runtime.init().output_dir
    start = max((int(path.name) for path in folder.glob("[0-9]*")), default=0)
    if start:
        accelerator.load_state(folder / str(start))
    for step in range(start, 10):
        if dist_runtime.should_stop(step):
            accelerator.save_state(folder / "draft")
            accelerator.wait_for_everyone()
            if accelerator.is_main_process and step > start:
                (folder / "draft").rename(folder / str(step))
            return
        optimizer.zero_grad()
        accelerator.backward(model(torch.randn(4, 6) * draw()).square().mean())
        optimizer.step()
        on_step(step + 1)
    return digest(*net.parameters())
"""


@pytest.mark.slow  # tests/gpu/test_gpu_cluster.py has the same on stand-in GPUs
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_preemption_redoes_no_step_and_a_crash_those_since_the_last_save(lab, cluster, framework):
    assert preempt_run_1(lab, cluster, TRAINER.format(framework)) == [*range(1, 12), *range(9, 13)]
    assert endings(cluster, 1) == ["preemption", "crash", "completed"]
    assert [attempt.saved_step for attempt in cluster.status(1).attempts[:2]] == [3, 8]


@pytest.mark.slow
def test_accelerate_sees_the_world_and_resumes_with_should_stop(lab, cluster):
    assert preempt_run_1(lab, cluster, ACCELERATE) == list(range(1, 11))
    assert endings(cluster, 1) == ["preemption", "completed"]
