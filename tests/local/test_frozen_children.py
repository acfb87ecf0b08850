"""Frozen code holds for child processes, caches, folder listings and other packages' import hooks."""

import pytest

from support import slow
from support.project import NO_TORCH


def after_an_edit(project, body, edit=None, **options):
    """The output of a run that goes on once helper.py has been edited."""
    project.app("\n    report()\n    wait_for_file('edited')" + body, **options)
    sweep = project.sweep(NO_TORCH)
    project.await_reports(1)
    for path in project.path.glob("*.py"):
        path.write_text(path.read_text().replace("1111", "22222"))
    if edit:
        edit()
    project.write("edited", "")
    return sweep.succeeds()


@pytest.mark.slow
def test_child_pythons_and_numba(project):
    project.write("helper.py", "def value(): return 1111")
    project.write("script.py", "import sys; print(1111 if sys.argv[1:] == ['-x'] else 0)")
    project.write("generated.py", "print(0)")
    project.write("jitted.py", "import numba\n@numba.njit(cache=True)\ndef value(): return 1111")
    body = """
    import subprocess, joblib, helper, jitted
    Path("generated.py").write_text("print(1000 + 111)")
    commands = [["-c", "import helper; print(helper.value())"], ["script.py", "-x"], ["-m", "script", "-x"]]
    commands.append(["generated.py"])
    children = [int(subprocess.check_output([sys.executable, *words])) for words in commands]
    return [*children, *joblib.Parallel(2)([joblib.delayed(helper.value)()]), jitted.value()]
    """
    assert "warning" not in after_an_edit(project, body)
    assert project.values() == [[1111] * 6]
    assert project.python("-c", "import jitted; print(jitted.value())").succeeds() == "22222\n"


def test_a_package_that_imports_every_file_in_its_folder(project):
    listings = """
        import glob, importlib, os, pathlib, pkgutil
        here = os.path.dirname(__file__)
        FOUND = [
            [name[:-3] for name in os.listdir(here) if name.endswith(".py")],
            [os.path.basename(name)[:-3] for name in glob.glob(here + "/*.py") if os.path.isfile(name)],
            [path.stem for path in pathlib.Path(here).glob("*.py")],
            [module.name for module in pkgutil.iter_modules([here])],
        ]
        NAMES = [
            [importlib.import_module(f"models.{name}").NAME for name in sorted(names) if name != "__init__"]
            for names in FOUND
        ]
    """
    project.write("models/__init__.py", listings)
    for name in ("kept", "renamed"):
        project.write(f"models/{name}.py", f"NAME = {name!r}")

    def edit():
        (project.path / "models/renamed.py").rename(project.path / "models/other.py")
        project.write("models/draft.py", "half of a")

    after_an_edit(project, "\n    import models\n    return models.NAMES", edit)
    assert project.values() == [[["kept", "renamed"]] * 4]


HOOKS = {
    "jaxtyping": "import jaxtyping; jaxtyping.install_import_hook('helper', 'beartype.beartype')",
    "beartype": "import beartype.claw; beartype.claw.beartype_package('helper')",
}


@pytest.mark.parametrize("hook", ["jaxtyping", slow("beartype")])
def test_a_type_checkers_import_hook_checks_the_frozen_source(project, hook):
    project.write("helper.py", "def add(number: int) -> int: return 1111 + int(number)")
    body = f"""
    {HOOKS[hook]}
    import doomed, helper
    try:
        helper.add("1")
    except Exception:
        return helper.add(1), doomed.VALUE
    """
    after_an_edit(project, body, project.write("doomed.py", "VALUE = 3").unlink)
    assert project.values() == [[1112, 3]]


def test_config_sources_name_the_apps_folder_and_reading_past_the_copy_is_warned_of(project):
    project.write("helper.py", "1111")
    project.write("same.py", "")
    config = "{data: '${hydra:runtime.config_sources.1.path}/data'}"
    body = "\n    return cfg.data, Path('helper.py').read_text(), Path('same.py').read_text()"
    output = after_an_edit(project, body, config=config)
    assert project.values() == [[f"{project.path}/data", "22222", ""]]
    assert f"The run has opened {project.path}/helper.py, which has changed since submission" in output
    assert output.count("warning") == 1


def test_a_script_that_has_changed_before_its_run_starts_is_no_cause_for_a_warning(project):
    project.app("""os.system("echo '# edited' >> app.py")""")
    output = project.sweep(NO_TORCH, "x=1,2").succeeds()
    assert (project.path / "app.py").read_text().count("# edited\n") == 2
    assert "has changed" not in output
