"""What reaches a task under the stock launcher reaches every rank under ours."""

import pytest

from support.project import NO_TORCH

CALLBACK = """
    import threading
    from hydra.experimental.callback import Callback
    from omegaconf import OmegaConf

    class Setup(Callback):
        def __init__(self):
            self.lock = threading.Lock()

        def on_multirun_start(self, **_):
            self.group = f"made by rank {RANK}"
            OmegaConf.register_new_resolver("early", lambda: shout("early"))

        def on_job_start(self, **_):
            with self.lock:
                report(group=self.group)
            OmegaConf.register_new_resolver("late", lambda: shout("late"))

    def shout(text):
        return text.upper()
"""


def test_what_hydras_callbacks_set_and_register(project):
    config = "{a: '${early:}', b: '${late:}', hydra: {callbacks: {setup: {_target_: __main__.Setup}}}}"
    project.app("report(values=[cfg.a, cfg.b])", top=CALLBACK, config=config)
    project.sweep(f"ranks_per_node=2 {NO_TORCH}").succeeds()
    assert [row["rank"] for row in project.reports(values=["EARLY", "LATE"])] == [0, 1]
    assert [row["rank"] for row in project.reports(group="made by rank -1")] == [0]


@pytest.mark.slow
def test_a_top_level_thread_count_holds_after_resume(project):
    body = "import torch; report(threads=torch.get_num_threads()); assert (HERE / 'mended').exists()"
    project.app(body, top="os.environ['OMP_NUM_THREADS'] = '1'")
    project.sweep().fails()
    project.write("mended", "")
    project.cli("resume").succeeds()
    assert {row["threads"] for row in project.reports()} == {1}


@pytest.mark.parametrize(("ranks_per_node", "answer"), [(1, "cmd=response_to_init rc=0"), (2, None)])
def test_a_tasks_only_rank_can_talk_to_sruns_pmi(cluster, ranks_per_node, answer):
    cluster.app("""
        if "PMI_FD" in os.environ:
            os.write(int(os.environ["PMI_FD"]), b"cmd=init pmi_version=2 pmi_subversion=0\\n")
            return os.read(int(os.environ["PMI_FD"]), 25).decode()
    """)
    cluster.sweep(f"ranks_per_node={ranks_per_node} srun_args=['--mpi=pmi2'] {NO_TORCH}").succeeds()
    assert cluster.values() == [answer]
