"""`training.train` as an app that reports each step, and waits at those that a test chooses."""

import functools
import tempfile

from support.ranks import values_of

WORKERS = 2

# At a step in `pauses`, the first attempt to get there waits for a notice, or for the file go-STEP.
TRAINS = f"""
    from support import training
    rt = dist_runtime.init()

    def on_step(step, _indices):
        been_here = HERE / f"paused-{{cfg.get('x')}}-{{step}}-{{rt.rank}}"
        pauses = step in cfg.get("pauses", []) and not been_here.exists()
        been_here.touch()
        facts = {{"attempt": rt.attempt, "run": [rt.run_id, rt.output_dir], "x": cfg.get("x")}}
        report(rank=rt.rank, step=step, done=False, pid=os.getpid(), **facts)
        if pauses:
            wait_until(lambda: is_asked_to_stop() or (HERE / f"go-{{step}}").exists())
        if fault := globals().get("fault"):
            fault(rt, step)

    loading = {{"num_workers": cfg.get("workers", {WORKERS}), "multiprocessing_context": cfg.get("context")}}
    weights = training.train(on_step, loading=loading, epochs=cfg.get("epochs", 3), every_steps=cfg.get("every"))
    report(rank=rt.rank, done=True, weights=weights)
    return weights
"""


@functools.cache
def unbroken(ranks):
    """The final weights of a run that nothing disturbed."""

    def train():
        from support import training

        return training.train(loading={"num_workers": WORKERS})

    with tempfile.TemporaryDirectory() as folder:
        return values_of(ranks, folder, train)[0]


def assert_each_step_once(project, ranks, attempts, **having):
    rows = project.reports(done=False, **having)
    assert [(row["rank"], row["step"]) for row in rows] == [
        (rank, step) for rank in range(ranks) for step in range(1, 13)
    ]
    assert sorted({row["attempt"] for row in rows}) == list(range(attempts))
    assert len({tuple(row["run"]) for row in rows}) == 1


def endings(project, index=0):
    return [attempt.ended_by for attempt in project.status(index).attempts]


def fault_once(statement, rank, step=6):
    """Top-level code for TRAINS, by which one rank does this in the first attempt."""
    return f"""
        import ctypes

        def load_batch():
            {statement}

        def fault(rt, step):
            if (rt.attempt, rt.rank, step) == (0, {rank}, {step}):
                load_batch()
    """


# Run 1 pauses at step 3 until the notice comes, and is killed at step 11. Run 0 is left alone.
INTERRUPTED = """

    def on_step(step):
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        report(x=cfg.x, step=step, attempt=attempt)
        if (cfg.x, attempt, step) == (1, 0, 3):
            wait_until(is_asked_to_stop)
        if (cfg.x, attempt, step, RANK) == (1, 1, 11, 1):
            wait_until(lambda: list(HERE.glob("sweep/1/checkpoints/step-*8")))
            os.kill(os.getpid(), signal.SIGKILL)
"""


def preempt_run_1(lab, cluster, app, keys="nodes=2"):
    """Runs an app of two ranks that calls `on_step`, twice. Returns the steps of the interrupted run."""
    cluster.app(INTERRUPTED + app)
    sweep = cluster.sweep(f"{keys} partition=grace runs_per_job=2", "x=0,1")
    cluster.await_reports(2, x=1, step=3)
    lab.preempt(cluster.status(1).attempts[0].hosts[0])
    sweep.succeeds()
    unbroken, interrupted = cluster.values()
    assert interrupted == unbroken is not None
    return [row["step"] for row in cluster.reports(x=1, rank=1)]
