"""A miss whenever an import would now give other code, and only then."""

import shutil
import zipfile

import pytest


@pytest.fixture
def imported(project):
    project.write("helper.py", "x = 1")
    project.write("package/__init__.py", "")
    project.write("package/part.py", "y = 1")
    project.write("package/table.json")
    project.record("""
        import colorsys, helper, package.part
        open(package.__path__[0] + '/table.json').read()
        for name in ('accelerator', 'package.fast'):
            try:
                __import__(name)
            except ImportError:
                pass
    """)
    return project


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("helper.py", "helper.py changed"),
        ("package/part.py", "part.py changed"),
        ("colorsys.py", "project/colorsys.py"),
        ("helper/__init__.py", "the module helper would now be imported from"),
        ("accelerator.py", "the module accelerator would now be imported from"),
        ("package/fast.py", "package/fast.py is new"),
        ("package/part/__init__.py", "package/part is new"),
    ],
)
def test_changed_or_shadowed_modules_are_named(imported, name, named):
    imported.write(name, "z = 2")
    assert named in imported.change()


@pytest.mark.parametrize("name", ["helper.py", "package/part.py"])
def test_absent_code_is_a_miss(imported, name):
    (imported.folder / name).unlink()
    assert name in imported.change()


def test_unrelated_files_beside_modules_do_not_matter(imported):
    for name in ("other.py", "package/other.py", "helper.txt", "colorsys/data.csv"):
        imported.write(name)
    shutil.rmtree(imported.folder / "__pycache__")
    assert imported.change() is None


@pytest.mark.parametrize("name", ["helper.py", "package/part.py", "package/table.json"])
def test_a_project_may_move_but_not_change_on_the_way(imported, name):
    moved = shutil.copytree(imported.folder, imported.top / "elsewhere/release-2")
    assert imported.change(modules=[moved]) is None
    (moved / name).write_text("z = 2")
    assert imported.change(modules=[moved]) == f"the file {moved / name} changed"
    shutil.copy(imported.folder / name, moved / name)
    shutil.rmtree(imported.folder)
    assert imported.change(modules=[moved], cwd=moved) is None


PICKLED = """
import inspect
from ray_ckpt.inputs.inside import kept
source = 'def init(): inspect.stack()'
if {is_loaded_by_engine}:
    source = open({path!r}).read()
exec(compile(source, {path!r}, 'exec'))
kept.log_pickled_sources([init])
init()
"""


@pytest.mark.parametrize("pickled_in", ["project", "driver"])
def test_the_source_of_a_pickled_class_is_checked_where_its_module_is_now(project, pickled_in):
    for folder in {"project", pickled_in}:
        project.write(f"../{folder}/shop/app.py", "def init(): inspect.stack()")
    path = project.top / pickled_in / "shop/app.py"
    project.record(PICKLED.format(path=str(path), is_loaded_by_engine=False))
    moved = shutil.copytree(project.folder, project.top / "release-2")
    shutil.rmtree(project.top / pickled_in)
    assert project.change(modules=[moved], cwd=moved) is None
    (moved / "shop/app.py").write_text("def init(): inspect.stack()  # a remark")
    assert project.change(modules=[moved], cwd=moved) == f"the file {moved}/shop/app.py changed"


def test_source_that_the_engine_loaded_by_its_path_is_still_checked_there(project):
    path = project.write("app.py", "def init(): inspect.stack()")
    project.record(PICKLED.format(path=str(path), is_loaded_by_engine=True))
    moved = shutil.copytree(project.folder, project.top / "release-2")
    path.write_text("def init(): pass")
    assert project.change(modules=[moved], cwd=moved) == f"the file {path} changed"


def test_a_longer_sys_path_matters_only_if_it_shadows(imported):
    extra = imported.top / "extra"
    extra.mkdir()
    assert imported.change(modules=[extra, imported.folder]) is None
    (extra / "helper.py").write_text("x = 2")
    assert imported.change(modules=[imported.folder, extra]) is None
    assert "extra/helper.py changed" in imported.change(modules=[extra, imported.folder])


def test_an_archive_on_sys_path_shadows_too(imported):
    with zipfile.ZipFile(imported.top / "extra.zip", "w") as archive:
        archive.writestr("helper.py", "x = 2")
    assert "extra.zip/helper.py" in imported.change(modules=[archive.filename, imported.folder])


def test_a_folder_that_the_program_adds_to_sys_path_is_watched(project):
    project.write("plugins/keep")
    project.record("import sys; sys.path.insert(0, 'plugins'); import colorsys")
    assert f"{project.write('plugins/colorsys.py')} is new" == project.change()


@pytest.mark.parametrize("prefix", [None, "bytecode"])
def test_the_source_counts_when_cached_bytecode_was_read(project, prefix):
    if prefix:
        project.env["PYTHONPYCACHEPREFIX"] = str(project.top / prefix)
    project.write("helper.py", "x = 1")
    project.record("import helper")
    project.record("import helper")
    project.write("helper.py", "x = 2")
    assert "helper.py changed" in project.change()


def test_a_python_child_that_has_ended_was_recorded(project):
    project.write("helper.py", "import os; os.environ.get('FLAVOUR')")
    project.record(
        "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import helper'])"
    )
    assert "FLAVOUR" in project.change(FLAVOUR="mint")
    project.write("unrelated.txt")
    assert project.change() is None
    project.write("helper.py", "x = 2")
    assert "helper.py changed" in project.change()


def test_a_new_distribution_matters_to_code_that_listed_them(project):
    project.record("import importlib.metadata as m; m.entry_points(group='plugins')")
    project.write("notes.txt")
    assert project.change() is None
    project.write("plugin-1.0.dist-info/METADATA")
    assert "plugin-1.0.dist-info is new" in project.change()


def test_a_module_that_appears_before_hashing_never_looks_fresh(project):
    from ray_ckpt.inputs.errors import InputsChanged

    project.run("import colorsys")
    project.write("colorsys.py", "x = 1")
    with pytest.raises(InputsChanged, match=r"colorsys\.py"):
        project.collect()


def test_bytecode_that_another_process_writes_meanwhile_makes_no_package_new(project):
    project.write("outer/__init__.py", "")
    project.write("outer/inner/__init__.py", "")
    project.env["PYTHONDONTWRITEBYTECODE"] = "1"
    project.run("import outer.inner")
    for package in ("outer", "outer/inner"):
        (project.folder / package / "__pycache__").mkdir()
    project.collect()
    assert project.change() is None


@pytest.mark.parametrize(
    "load",
    [
        "sys.path.insert(0, 'vendor'); import helper",
        "sys.path.insert(0, os.path.dirname(app.__file__) + '/vendor'); import helper",
        "runpy.run_path(os.path.abspath('vendor/helper.py'))",
    ],
)
def test_code_outside_sys_path_is_checked_where_the_project_is_now(project, load):
    project.write("app.py", "")
    project.write("vendor/helper.py", "x = 1")
    project.record(f"import app, os, runpy, sys; {load}")
    moved = shutil.copytree(project.folder, project.top / "release-2")
    launch, helper = {"modules": [moved], "cwd": moved}, moved / "vendor/helper.py"
    assert project.change(**launch) is None
    helper.write_text("x = 2")
    assert project.change(**launch) == f"the file {helper} changed"
    helper.unlink()
    assert project.change(**launch) == f"the file {helper} is missing"


def test_a_folder_added_to_sys_path_is_watched_where_the_project_is_now(project):
    project.write("vendor/other.py", "")
    project.record("import sys; sys.path.insert(0, 'vendor'); import colorsys")
    moved = shutil.copytree(project.folder, project.top / "release-2")
    (moved / "vendor/colorsys.py").touch()
    assert project.change(modules=[moved], cwd=moved) == f"{moved}/vendor/colorsys.py is new"


def test_code_need_not_follow_a_working_folder_that_moves_alone(project):
    helper = project.write("vendor/helper.py", "x = 1")
    project.record(f"import sys; sys.path.insert(0, {str(helper.parent)!r}); import helper")
    assert project.change(cwd=project.home) is None


def test_a_mapped_library_is_checked_in_both_places_of_a_moved_package(project):
    project.write("package/__init__.py", "import ctypes; ctypes.CDLL(__path__[0] + '/libk.so')")
    library = project.compile("package/libk.so", "int value = 1;", "-shared")
    project.run("import package")
    project.collect(mapped=[library])
    moved = shutil.copytree(project.folder, project.top / "release-2")
    assert project.change(modules=[moved]) is None
    rebuilt = project.compile("../release-2/package/libk.so", "int value = 2;", "-shared")
    assert project.change(modules=[moved]) == f"the file {rebuilt.resolve()} changed"
    shutil.copy(library, rebuilt)
    library.unlink()
    assert project.change(modules=[moved]) == f"the file {library} is missing"
