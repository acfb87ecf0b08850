"""Every run uses the code as it was at submission."""

import os
from pathlib import Path

import pytest

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Code
from dist_runtime.sweep.plan import code_snapshot
from support import slow
from support.project import NO_TORCH, Project

IMPORTS_EVERYTHING = """
    import importlib.util, inspect, multiprocessing
    if cfg.x == 0:
        report()
        wait_for_file("edited")
    import doomed, helper, library, mapped, built
    from package import part
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply(in_worker)
    data = [Path("data/rows.txt").read_text(), (Path(helper.__file__).parent / "data/rows.txt").read_text()]
    modules = [module.VALUE for module in (doomed, helper, library, mapped, part)]
    return ["OLD", cfg.value, cfg.extra.value, *modules, *spawned, inspect.getsource(helper)[9:12], built.VALUE, data]
"""
IN_WORKER = """
    import __editable___mapped_finder

    def in_worker():
        import helper
        return "OLD", helper.VALUE
"""
# As setuptools installs a package in editable mode.
FINDER = """
    import importlib.util, os, sys
    MAPPING = {"mapped": os.environ["TEST_PROJECT"] + "/../checkout/mapped"}

    class Finder:
        def find_spec(name, *_):
            return importlib.util.spec_from_file_location(name, MAPPING[name] + "/__init__.py") if name in MAPPING else None

    sys.meta_path.append(Finder)
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.close()


@pytest.mark.parametrize("with_git", [True, slow(False)])
def test_edits_after_submission_reach_no_run(project, with_git):
    config = "{defaults: [{extra: one}, _self_], x: 0, value: OLD, hydra: {searchpath: ['pkg://library']}}"
    project.app(IMPORTS_EVERYTHING, top=IN_WORKER, config=config)
    project.write("__editable___mapped_finder.py", FINDER)
    project.write(".gitignore", "data\nbuilt.py\nreports\ncommand-*")
    project.write("data/rows.txt", "rows")
    names = [
        "doomed.py",
        "helper.py",
        "package/part.py",
        "../lib/library/__init__.py",
        "../checkout/mapped/__init__.py",
    ]
    sources = [project.write(name, 'VALUE = "OLD"') for name in (*names, "built.py")]
    sources += [
        project.write("../lib/library/extra/one.yaml", "value: OLD"),
        project.path / "app.py",
        project.path / "config.yaml",
    ]
    if with_git:
        project.git("init", "-q")
        project.git("add", "app.py")
        project.git("commit", "-qm", "first")
    sweep = project.sweep(
        NO_TORCH, "x=0,1", PYTHONPATH=f"{project.path.parent}/lib:{project.env['PYTHONPATH']}"
    )
    project.await_reports(1)
    for path in sources:
        path.write_text(path.read_text().replace("OLD", "NEWER"))
    (project.path / "doomed.py").unlink()
    project.write("edited", "")
    sweep.succeeds()
    assert project.values() == [["OLD"] * 11 + ["NEWER" if with_git else "OLD", ["rows", "rows"]]] * 2
    run = project.runs()[0]
    assert (run["commit"], run["dirty"]) == (
        (project.git("rev-parse", "HEAD"), True) if with_git else (None, False)
    )


def test_snapshot_false_uses_the_code_as_it_is(project):
    project.app("import helper; (HERE / 'helper.py').write_text('VALUE = 22'); return helper.VALUE")
    project.write("helper.py", "VALUE = 1")
    project.sweep(f"snapshot=false {NO_TORCH}", "x=0,1").succeeds()
    assert project.values() == [1, 22]
    assert not (project.path / "sweep/.dist/code").exists()


def listed(project):
    listing = code_snapshot.list_code(
        Code([str(project.path)]), project.path / "sweep", project.path / "copy"
    )
    return listing, sorted(str(path.relative_to(project.path)) for path in listing.sizes)


@pytest.mark.parametrize("with_git", [True, False])
def test_what_is_code(project, with_git):
    code = ["a.py", "conf/a.yaml", "small.json", ":odd name.py", "nested/b.py"]
    never = [
        "env/pyvenv.cfg",
        "env/x.py",
        "outputs/1/.hydra/config.yaml",
        "outputs/1/x.py",
        "sweep/x.py",
        ".env",
        "data/x.npy",
    ]
    for name in (*code, *never, "notes.txt", "ignored.py"):
        project.write(name, "")
    if with_git:
        project.git("init", "-q")
        project.git("init", "-q", "nested")
        project.write(".gitignore", "data/\nignored.py")
    assert listed(project)[1] == sorted(code + ([".gitignore", "notes.txt"] if with_git else ["ignored.py"]))


def test_earlier_outputs_do_not_make_a_clean_commit_dirty(project):
    project.write("a.py", "")
    project.write("multirun/1/multirun.yaml", "hydra:\n  runtime:\n    config_sources: []")
    project.git("init", "-q")
    project.git("add", "a.py")
    project.git("commit", "-qm", "first")
    assert not listed(project)[0].code.is_dirty
    project.write("a.py", "edited")
    assert listed(project)[0].code.is_dirty


def test_too_much_is_refused_with_the_big_files_named(project):
    project.app("report()")
    project.git("init", "-q")
    os.truncate(project.write("weights.bin", ""), 50 * 10**9)
    output = project.sweep(NO_TORCH).fails()
    assert "weights.bin (50,000.0 MB)" in output
    assert ".gitignore" in output
    assert not (project.path / "sweep/.dist").exists()


def test_too_many_files_are_refused(project, monkeypatch):
    monkeypatch.setattr(code_snapshot, "MAX_FILES", 3)
    for number in range(5):
        project.write(f"many/{number}.py", "")
    with pytest.raises(UsageError, match=r"many \(4 files\)"):
        listed(project)


def test_ignored_linked_and_far_configs_and_modules_are_frozen_too(project):
    config = f"""
        defaults: [_self_, {{optional local: mine}}, {{linked: one}}, {{far: one}}]
        x: 0
        hydra: {{searchpath: ['file://{project.path.parent}/elsewhere']}}
    """
    project.app(
        """
        report()
        wait_for_file("edited")
        import single
        from linked import module
        assert cfg.x == 0 or (HERE / "mended").exists()
        return [cfg.local.value, cfg.linked.value, cfg.far.value, module.VALUE, single.VALUE]
    """,
        config=config,
    )
    sources = [
        project.write(name, "value: OLD")
        for name in ("local/mine.yaml", "../common/one.yaml", "../elsewhere/far/one.yaml")
    ]
    sources += [project.write(name, "VALUE = 'OLD'") for name in ("../common/module.py", "../single.py")]
    (project.path / "linked").symlink_to("../common")
    (project.path / "single.py").symlink_to("../single.py")
    project.write(".gitignore", "local\nreports\ncommand-*")
    project.git("init", "-q")
    sweep = project.sweep(NO_TORCH, "x=0,1")
    project.await_reports(1)
    for path in sources:
        path.write_text(path.read_text().replace("OLD", "NEWER"))
    project.write("edited", "")
    sweep.fails()
    project.write("mended", "")
    (copy,) = project.path.glob("sweep/.dist/code/*")
    purged = Path(f"{copy}{project.path}/single.py")
    purged.rename(project.path / "aside")
    assert "has lost files" in project.cli("resume").fails()
    (project.path / "aside").rename(purged)
    project.cli("resume").succeeds()
    assert [run["result"] for run in project.runs()] == [["OLD"] * 5] * 2


def test_groups_deep_behind_a_link_and_a_config_named_multirun_are_composed(project):
    project.app("return [cfg.shared.model.width, cfg.mode.name]")
    project.write("../common/model/small.yaml", "width: 3")
    (project.path / "shared").symlink_to("../common")
    project.write("mode/multirun.yaml", "name: many")
    project.write("mode/single.yaml", "name: one")
    project.sweep(NO_TORCH, "+shared/model=small", "+mode=single,multirun").succeeds()
    assert [run["result"] for run in project.runs()] == [[3, "one"], [3, "many"]]


def test_a_link_to_packages_is_frozen_and_one_to_data_is_not(project):
    for link, name in (("third_party", "lib/__init__.py"), ("data", "set/download.py")):
        project.write(f"../{link}/{name}", "")
        (project.path / link).symlink_to(f"../{link}")
    project.write("../third_party/beside/0.json", "")
    (project.path / "../data/loop").symlink_to("loop")
    listing = code_snapshot.list_code(
        Code([str(project.path)]), project.path / "sweep", project.path / "copy"
    )
    assert [link.name for link in listing.links] == ["third_party"]
    outside = [path for path in listing.sizes if not path.is_relative_to(project.path)]
    assert outside == [project.path.parent / "third_party/lib/__init__.py"]


def test_a_signal_during_the_copy_leaves_the_folder_free(project):
    project.app(
        "pass",
        top="""
            if os.environ.get("INTERRUPT"):
                import shutil
                shutil.copy = lambda *_: signal.raise_signal(signal.SIGTERM)
        """,
    )
    assert "Nothing was submitted" in project.sweep(NO_TORCH, INTERRUPT="1").fails()
    project.sweep(NO_TORCH).succeeds()


def test_links_in_a_config_folder_and_behind_other_links_are_copied_whole(project):
    outside = project.path.parent
    deep, package = (
        project.write("../sh/model/enc/vit/b.yaml", ""),
        project.write("../else/b/__init__.py", ""),
    )
    project.write("conf/config.yaml", "")
    project.write("../else/b/b.yaml", "")
    (outside / "sh/loop").symlink_to("loop")
    (outside / "third_party").mkdir()
    links = {
        project.path / "conf/shared": "sh",
        project.path / "lib": "third_party",
        outside / "third_party/b": "else/b",
    }
    for link, target in links.items():
        link.symlink_to(outside / target)
    found = Code([str(project.path)], [str(project.path / "conf")])
    copy = code_snapshot.list_code(found, project.path / "sweep", outside / "copy").make().copy
    deep.unlink()
    package.unlink()
    assert Path(f"{copy}{project.path}/conf/shared/model/enc/vit/b.yaml").exists()
    assert Path(f"{copy}{project.path}/lib/b/__init__.py").exists()
