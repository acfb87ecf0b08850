"""What only a real GPU can prove. One is enough, and up to two are used. `scripts/test-gpu` runs this file."""

import pytest

from support.gpus import start_a_long_kernel
from support.interruptions import endings
from support.ranks import values_of

ON_A_GPU = """
    import torch, torch.distributed as dist
    rt = dist_runtime.init()
    total = torch.ones(1, device=rt.device)
    dist.all_reduce(total)
    batches = torch.utils.data.DataLoader(range(4), num_workers=1, pin_memory=True)  # forked after CUDA began
    report(seen=[dist.get_backend(), rt.device, torch.cuda.current_device(), total.item(), sum(batches).item()])
"""


@pytest.fixture
def ranks(gpus):
    return min(gpus, 2)


@pytest.mark.parametrize("preload", ["true", "false"])
def test_each_rank_has_its_gpu_and_nccl(project, ranks, preload):
    project.app(ON_A_GPU)
    project.sweep(f"gpus_per_node={ranks} preload={preload}").succeeds()
    assert [row["seen"] for row in project.reports()] == [
        ["nccl", f"cuda:{n}", n, ranks, 6] for n in range(ranks)
    ]


def test_plain_python(project):
    project.app(ON_A_GPU)
    project.python("app.py").succeeds()
    assert project.reports()[0]["seen"] == ["nccl", "cuda:0", 0, 1, 6]


def test_a_module_that_starts_cuda_is_not_preloaded(project):
    project.write("eager.py", "import torch; torch.cuda.init()")
    project.app(ON_A_GPU, top="import eager")
    assert (
        "Not preloading eager: importing it starts CUDA"
        in project.sweep("gpus_per_node=1 preload=[eager]").succeeds()
    )


def test_a_rank_exits_cleanly_with_kernels_in_flight(project, ranks):
    project.app(
        top="import atexit, torch",
        body="""
            rt = dist_runtime.init()
            global kept
            kept = torch.ones(512, 512, device=rt.device), torch.ones(8).pin_memory()
            atexit.register(lambda: report(at_exit=kept[0].sum().item()))
            for _ in range(20):
                kept[0] @ kept[0]
        """,
    )
    project.sweep(f"gpus_per_node={ranks}").succeeds()
    assert [row["at_exit"] for row in project.reports()] == [512 * 512] * ranks
    assert [(attempt.ended_by, attempt.secondary_failures) for attempt in project.status().attempts] == [
        ("completed", "")
    ]


def test_results_on_the_gpu_reach_the_sweeper_on_the_cpu(project):
    project.app("""
        import torch
        device = dist_runtime.init().device

        class Local:  # only cloudpickle can carry it
            __repr__ = lambda self: f"{self.loss!r} {self.net.weight.device}"

        value = Local()
        value.loss, value.net = torch.ones(1, device=device), torch.nn.Linear(1, 1, device=device)
        return value if cfg.x else value.loss
    """)
    project.sweep("gpus_per_node=1 runs_per_job=2", "x=0,1").succeeds()
    assert project.values() == ["tensor([1.])", "tensor([1.]) cpu"]


# Run 1 is stopped at step 3, and killed at step 7. Run 0 is left alone.
INTERRUPTED = """
    import torch
    from support.training import Average, digest, make_net

    rt = dist_runtime.init()
    torch.use_deterministic_algorithms(True)
    net = make_net().to(rt.device)
    model = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    optimizer, average = torch.optim.AdamW(net.parameters(), lr=0.01), Average(net[0].weight)
    forward = torch.compile(model) if cfg.compiled else model
    torch.manual_seed(rt.rank)

    checkpoints = dist_runtime.Checkpointer({"model": forward, "optimizer": optimizer, "average": average}, every_steps=2)
    for step in range(checkpoints.restore(), 9):
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(torch.randn(8, 6, device=rt.device)).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        average.update(net[0].weight)
        if (cfg.x, rt.attempt, step) == (1, 0, 2):
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(is_asked_to_stop)
        if (cfg.x, rt.attempt, step, rt.rank) == (1, 1, 6, 0):
            wait_until(lambda: list(HERE.glob("sweep/1/checkpoints/step-*6")))
            os.kill(os.getpid(), signal.SIGKILL)
        checkpoints.step()
    report(x=cfg.x, weights=digest(*net.state_dict().values(), average.value))
"""


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_run_in_bf16_with_cudas_random_numbers_and_an_own_entry_resumes_exactly(project, ranks, compiled):
    project.app(INTERRUPTED)
    keys = f"gpus_per_node={ranks} runs_per_job=2"
    project.sweep(keys, "x=0,1", f"+compiled={compiled}", CUBLAS_WORKSPACE_CONFIG=":4096:8").succeeds()
    assert endings(project, 1) == ["preemption", "crash", "completed"]
    unbroken, interrupted = ([row["weights"] for row in project.reports(x=x)] for x in (0, 1))
    assert len(unbroken) == ranks
    assert interrupted == unbroken


def test_cudas_random_state_is_restored(tmp_path):
    def run():
        import torch

        from dist_runtime import Checkpointer

        checkpoints = Checkpointer({})
        if not checkpoints.restore():
            torch.cuda.manual_seed(4711)
            torch.rand(100, device="cuda")
            checkpoints.step()
            checkpoints.save()
        return torch.cuda.initial_seed(), torch.rand(3, device="cuda").tolist()

    assert values_of(1, tmp_path, run) == values_of(1, tmp_path, run)


def test_a_background_save_is_pinned_and_holds_its_step_while_kernels_run(tmp_path):
    def run():
        import torch

        from dist_runtime import Checkpointer, init

        device, side = init().device, torch.cuda.Stream()
        model = torch.nn.ParameterList([torch.zeros(2**22, device=device) for _ in range(8)]).requires_grad_(
            False
        )
        checkpoints = Checkpointer({"model": model}, every_steps=3, background=True)
        restored = checkpoints.restore(), {bound.item() for weights in model for bound in weights.aminmax()}
        torch.cuda.synchronize()
        for _ in range(8):
            with torch.cuda.stream(side):
                start_a_long_kernel()
                for weights in model:
                    weights += 1
            checkpoints.step()
        return restored, {tensor.is_pinned() for tensor in checkpoints._state._buffer._kept.values()}

    assert values_of(1, tmp_path, run) == [((0, {0}), {True})]
    assert values_of(1, tmp_path, run) == [((6, {6}), {True})]


def test_gpu_memory_is_free_again_after_a_restart(project):
    project.app("""
        import torch
        rt = dist_runtime.init()
        report(free=torch.cuda.mem_get_info()[0])
        if rt.attempt == 0:
            held = torch.empty(2**30, dtype=torch.uint8, device=rt.device)
            report(free=torch.cuda.mem_get_info()[0])
            # A worker inherits the device's files, which keep the memory taken for as long as it lives.
            workers = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    project.sweep("gpus_per_node=1").succeeds()
    at_first, while_held, after_restart = (row["free"] for row in project.reports())
    assert while_held <= at_first - 2**30
    assert after_restart > at_first - 2**28


def test_a_device_side_assert_is_the_programs_fault(project):
    project.app("""
        from support.gpus import trigger_an_assert
        trigger_an_assert(dist_runtime.init().device)
    """)
    output = project.sweep("gpus_per_node=1").fails()
    assert "device-side assert triggered" in output
    assert [attempt.failure.kind for attempt in project.status().attempts] == ["fault", "fault"]
