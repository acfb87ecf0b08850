import pytest

from support import slow
from support.project import NO_TORCH

TWO = f"ranks_per_node=2 {NO_TORCH}"


def test_rank_0_alone_writes_hydras_files_and_runs_its_callbacks(project):
    project.app(
        top="""
            import ctypes, logging
            from hydra.experimental.callback import Callback

            class Spy(Callback):
                def on_multirun_start(self, **_): report(call="sweep")
                def on_job_start(self, **_): report(call="start")
                def on_job_end(self, job_return, **_): report(call="end", value=job_return.return_value)
        """,
        config="hydra: {callbacks: {spy: {_target_: __main__.Spy}}}",
        body="""
            logging.getLogger("app").info("logged by %d", RANK)
            ctypes.CDLL(None).puts(b"C output of %d" % RANK)
            return RANK + 10
        """,
    )
    output = project.sweep(TWO).succeeds()
    calls = [(row["rank"], row["call"], row.get("value")) for row in project.reports()]
    assert calls == [(-1, "sweep", None), (0, "start", None), (0, "end", 10)]
    run = project.path / "sweep/0"
    assert (run / ".hydra/config.yaml").exists()
    usual, own = (run / "app.log").read_text(), (run / "logs/rank1.log").read_text()
    assert "logged by 0" in usual
    assert "logged by 1" not in usual + output
    assert own.count("logged by 1") == own.count("C output of 1") == 1
    assert "C output of 0" in output


def test_one_folder_and_one_now_for_all_ranks(project):
    project.app(
        "report(x=cfg.x, dir=HydraConfig.get().runtime.output_dir, stamp=cfg.stamp, id=HydraConfig.get().job.id)",
        config="{x: 0, stamp: '${now:%S.%f}'}",
    )
    subdir = "hydra.sweep.subdir=${now:%f}_${hydra.job.id}"
    project.sweep(TWO, "hydra.sweep.dir=out/${now:%H%M%S%f}", subdir, "x=1,2").succeeds()
    folders = sorted(project.path.glob("out/*/[0-9]*"))
    assert len(folders) == 2
    for x in (1, 2):
        first, second = project.reports(x=x)
        assert (first["dir"], first["stamp"]) == (second["dir"], second["stamp"])
        assert first["dir"] in map(str, folders)
        assert first["dir"].endswith(first["id"])


@pytest.mark.parametrize(
    "body",
    [
        "return 1",
        slow("Path(HydraConfig.get().runtime.output_dir, 'model.pt').touch()"),
        slow("Path('sweep/best.pt').touch()"),
        "raise ValueError",
    ],
    ids=["result", "file", "file above the run", "failure"],
)
def test_a_used_sweep_folder_is_refused_and_left_as_it_was(project, body):
    project.app(body)
    project.sweep(NO_TORCH, "x=1").process.wait()
    before = {path: path.read_bytes() for path in project.path.glob("sweep/**/*.*") if path.is_file()}
    assert "is already in use by another sweep. Set hydra.sweep.dir" in project.sweep(NO_TORCH, "x=2").fails()
    assert {path: path.read_bytes() for path in before} == before


def test_a_live_sweeps_folder_is_refused(project):
    project.app("report(); wait_for_file('go')")
    first = project.sweep(NO_TORCH)
    project.await_reports(1)
    assert "already in use" in project.sweep(NO_TORCH).fails()
    project.write("go", "")
    first.succeeds()


def test_another_launchers_outputs_are_not_inherited(project):
    project.app("report()")
    project.write("sweep/0/checkpoints/last.pt", "")
    assert "it holds" in project.sweep(NO_TORCH).fails()
    assert not project.reports()


def test_two_runs_with_one_subfolder_are_refused_and_the_folder_stays_usable(project):
    project.app("return cfg.x")
    output = project.sweep(NO_TORCH, "hydra.sweep.subdir=same", "x=1,2").fails()
    assert "Runs 0 and 1 would share the folder" in output
    assert "Traceback" not in output
    project.sweep(NO_TORCH, "x=1,2").succeeds()
    assert project.values() == [1, 2]
