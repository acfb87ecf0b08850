"""An app that runs under `python app.py` runs under the launcher."""

import gzip
import sys

import pytest

from support import slow
from support.project import NO_TORCH

TWO = "ranks_per_node=2"


@pytest.mark.parametrize("preload", ["true", slow("false")])
def test_a_rank_looks_like_a_fresh_python(project, preload):
    project.write("lib/extra.py", "VALUE = 'from sys.path'")
    project.write("sibling.py", "VALUE = 'from a sibling'")
    project.app(
        top="""
            had_torch = "torch" in sys.modules
            import atexit, multiprocessing, random, threading
            import numpy, torch
            sys.path.insert(0, str(HERE / "lib"))
            import sibling
            LOCK = threading.Lock()
            torch.set_default_dtype(torch.float64)

            class Squares(torch.utils.data.Dataset):
                def __len__(self): return 3
                def __getitem__(self, index): return index ** 2
        """,
        body="""
            import extra
            method = multiprocessing.get_start_method(allow_none=True)
            workers = torch.utils.data.DataLoader(Squares(), num_workers=RANK, multiprocessing_context="spawn" if RANK else None)
            with LOCK:
                atexit.register(
                    report,
                    same=[extra.VALUE, sibling.VALUE, torch.get_default_dtype(), [int(x) for x in workers], method, __name__],
                    draws=[random.random(), numpy.random.rand(), torch.rand(1).item()],
                    had_torch=had_torch,
                )
        """,
    )
    project.sweep(f"{TWO} preload={preload}").succeeds()
    first, second = project.reports()
    assert (first["rank"], second["rank"]) == (0, 1)  # as the top-level code saw it
    expected = ["from sys.path", "from a sibling", "torch.float64", [0, 1, 4], None, "__main__"]
    assert first["same"] == second["same"] == expected
    assert all(ours != theirs for ours, theirs in zip(first["draws"], second["draws"], strict=True))
    assert first["had_torch"] == (preload == "true")


def test_resolvers_and_config_store_at_the_top_and_under_the_guard(project):
    project.app(
        top="""
            import threading
            from dataclasses import dataclass
            from hydra.core.config_store import ConfigStore
            from omegaconf import OmegaConf
            lock = threading.Lock()

            @dataclass
            class Model:
                width: int = 3

            ConfigStore.instance().store(group="model", name="small", node=Model)
            OmegaConf.register_new_resolver("at_top", lambda: lock.locked())
        """,
        start="""
            if __name__ == "__main__":
                ConfigStore.instance().store(group="data", name="tiny", node={"rows": 5})
                OmegaConf.register_new_resolver("guarded", lambda: lock.locked() or 7)
                main()
        """,
        config="{defaults: [_self_, {model: small}, {data: tiny}], a: '${at_top:}', b: '${guarded:}'}",
        body="""
            report(seen=[cfg.a, cfg.b, cfg.data.rows, isinstance(OmegaConf.to_object(cfg.model), Model)])
            return Model(9)
        """,
    )
    project.sweep(NO_TORCH).succeeds()
    assert project.reports()[0]["seen"] == [False, 7, 5, True]
    assert project.values() == ["Model(width=9)"]


@pytest.mark.parametrize("command", [["-m", "pkg.app"], slow(["-m", "pkg"]), ["bin/tool"]], ids=" ".join)
def test_modules_and_console_scripts(project, command):
    project.app("return [helper.VALUE, cfg.x]", top="from . import helper", name="pkg/app.py")
    project.write("pkg/__init__.py", "")
    project.write("pkg/helper.py", "VALUE = 4")
    project.write("pkg/__main__.py", "from .app import main\nmain()")
    project.write("bin/tool", "import sys\nfrom pkg.app import main\nsys.exit(main())")
    installed = f"{project.env['PYTHONPATH']}:{project.path}"
    env = {} if command[0] == "-m" else {"PYTHONPATH": installed}
    project.python(*command, *project.sweep_arguments(NO_TORCH, "x=2"), **env).succeeds()
    assert project.values() == [[4, 2]]


def test_chdir_env_set_and_the_original_cwd(project):
    project.write("vendor/vendored.py", "VALUE = 8")
    project.app(
        config="""
            hydra:
              job:
                chdir: true
                env_set:
                  PYTHONPATH: ${hydra:runtime.cwd}/vendor:${oc.env:PYTHONPATH}
                  OMP_NUM_THREADS: "3"
                  TOKEN: ${oc.env:SECRET}
        """,
        body="""
            import vendored
            env = os.environ
            report(seen=[os.getcwd(), hydra.utils.get_original_cwd(), vendored.VALUE, env["OMP_NUM_THREADS"], env["TOKEN"]])
        """,
    )
    project.sweep(f"{TWO} {NO_TORCH}", SECRET="hunter2").succeeds()
    expected = [str(project.path / "sweep/0"), str(project.path), 8, "3", "hunter2"]
    assert [row["seen"] for row in project.reports()] == [expected] * 2
    record = b"".join(path.read_bytes() for path in project.path.glob("sweep/.dist/**/*.json"))
    assert b"OMP_NUM_THREADS" in record
    assert b"hunter2" not in record


def test_a_script_that_edits_argv_and_leaves_its_folder(project):
    project.write("queue.py", "raise ImportError('the working folder is not on the path')")
    project.app(
        "return [FLAG, os.getcwd()]", top="FLAG = sys.argv.pop(1)\nos.chdir('src')", name="src/app.py"
    )
    project.python("src/app.py", "--fast", *project.sweep_arguments(NO_TORCH)).succeeds()
    assert f'["--fast", "{project.path}/src"]' in (project.path / "src/returns.jsonl").read_text()


def test_no_main_guard_submits_once_and_what_follows_runs_once(project):
    project.app("report(at='task')", start="main()\nreport(at='after')")
    project.sweep(f"{TWO} {NO_TORCH}").succeeds()
    assert [(row["at"], row["rank"]) for row in project.reports()] == [
        ("after", -1),
        ("task", 0),
        ("task", 1),
    ]


def test_no_main_guard_with_spawned_workers_is_told_the_cure(project):
    body = """
        worker = multiprocessing.get_context("spawn").Process(target=print)
        worker.start()
        worker.join()
        return worker.exitcode
    """
    project.app(body, top="import multiprocessing", start="main()")
    sweep = project.sweep(NO_TORCH, "hydra.sweep.dir=${now:%f}", f"--config-path={project.path}")
    assert 'under `if __name__ == "__main__":`' in sweep.succeeds()
    assert project.values() == [1]


def test_a_script_with_two_sweeps(project):
    project.app(
        "return STAGE",
        start="""
            for STAGE in ("first", "second"):
                os.environ["STAGE"] = STAGE
                main()
        """,
    )
    project.sweep(NO_TORCH, "hydra.sweep.dir=${oc.env:STAGE}").succeeds()
    assert project.values() == ["first", "second"]


ZEN = """
import threading
from hydra_zen import launch, make_config

def sweep(task):
    overrides = ["hydra/launcher=dist_local", "hydra.launcher.preload=false", "x=1,2"]
    (runs,) = launch(make_config(x=0), task, overrides, multirun=True, version_base="1.3", to_dictconfig=True)
    print("values", [run.return_value for run in runs])
"""


def test_a_function_with_no_file(project):
    assert "values [10, 20]" in project.python("-c", ZEN + "sweep(lambda cfg: cfg.x * 10)").succeeds()


def test_a_function_with_no_file_that_cannot_be_pickled(project):
    output = project.python("-c", ZEN + "lock = threading.Lock()\nsweep(lambda cfg: lock)").fails()
    assert "Move the function into an importable module" in output


def test_interpreter_flags_reach_the_ranks(project):
    project.app("return __debug__")
    project.start(sys.executable, "-O", "app.py", *project.sweep_arguments(NO_TORCH)).succeeds()
    assert project.values() == [False]


def test_a_sibling_named_like_a_module_that_was_preloaded(project):
    project.write("statistics.py", "OURS = True")
    project.app("import statistics; return statistics.OURS")
    project.sweep().succeeds()
    assert project.values() == [True]


@pytest.mark.parametrize("uses_c", [True, False], ids=["with C", "Python alone"])
def test_a_rank_exits_as_python_does(project, uses_c):
    project.app(
        top="""
            import atexit, ctypes, gzip, multiprocessing, threading

            def write_down(queue):
                wait_for_file("handled")
                (HERE / "queued").write_text(str(sum(len(queue.get(timeout=30)) for _ in range(20))))

            class Global:
                def __del__(self, path=HERE / "finalized"):
                    path.touch()
                    print("last words", end="")
        """,
        body="""
            import torch
            global kept, zipped
            kept, zipped = Global(), gzip.GzipFile(HERE / "zipped", "w")
            zipped.write(b"never closed")
            torch.only_here = open(HERE / "python", "w")
            torch.only_here.write("never closed")
            kept.cycle = kept
            if cfg.x:
                libc = ctypes.CDLL(None)
                libc.fopen.restype = libc.strdup.restype = ctypes.c_void_p
                libc.fputs(b"never closed", ctypes.c_void_p(libc.fopen(bytes(HERE / "c"), b"w")))
                libc["__cxa_atexit"](libc.system, ctypes.c_void_p(libc.strdup(b"touch handled-in-c")), None)
            atexit.register((HERE / "handled").touch)
            queue = multiprocessing.Queue()
            multiprocessing.Process(target=write_down, args=[queue]).start()
            for _ in range(20):  # most are pickled only in multiprocessing's exit handler, which comes last
                queue.put(torch.zeros(50_000).numpy())
            threading.Timer(0.2, (HERE / "joined").touch).start()
        """,
    )
    assert "last words" in project.sweep("", f"x={int(uses_c)}").succeeds()
    assert [name for name in ("finalized", "handled", "joined") if not (project.path / name).exists()] == []
    assert (project.path / "python").read_text() == "never closed"
    if uses_c:
        assert (project.path / "handled-in-c").exists()
        assert (project.path / "c").read_text() == "never closed"
    assert (project.path / "queued").read_text() == "1000000"
    assert gzip.decompress((project.path / "zipped").read_bytes()) == b"never closed"
    assert project.status().attempts[0].secondary_failures == ""


def test_a_preloaded_package_allows_the_quick_exit_and_a_plain_file_that_it_holds_is_flushed(project):
    project.app(
        """
        import sklearn.base
        from dist_runtime.worker import fast_exit
        sklearn.base.file = open(HERE / "kept", "wb")
        sklearn.base.file.write(b"never closed")
        in_package = {path for path in fast_exit._native_libraries() if "/sklearn/" in path}
        return bool(in_package) and in_package <= fast_exit._own_libraries
        """
    )
    project.sweep("preload=[sklearn.base]").succeeds()
    assert project.values() == [True]
    assert (project.path / "kept").read_bytes() == b"never closed"
