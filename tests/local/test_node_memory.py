"""Snapshots in the memory of a real supervisor."""

APP = """
    from dist_runtime.rank import link
    from dist_runtime.rank.checkpoint import node_memory, writers
    from support import training

    rt, steps = dist_runtime.init(), []

    def on_step(step, _indices):
        steps.append(step)
        writers.wait_for_all()
        kept = node_memory.of_this_rank().labels()
        if (cfg.x, rt.attempt, rt.rank) == (0, 0, 1) and kept:
            report(step=step)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5 * ((cfg.x, rt.attempt) == (0, 0)))

    sizes = [os.fstat(fd).st_size for fd in link.current().snapshot_fds]
    digest = training.train(on_step, epochs=20)
    return [digest, steps[0], any(sizes)]
"""


def test_a_restart_goes_on_from_a_snapshot_and_the_next_run_gets_none_of_it(project):
    project.app(APP)
    project.sweep("ranks_per_node=2 runs_per_job=2", "x=0,1").succeeds()
    (digest, first, had_memory), unbroken = project.values()
    assert (unbroken, had_memory) == ([digest, 1, False], True)
    assert 1 < first <= project.reports()[0]["step"]
    assert project.status().attempts[0].saved_step is None
