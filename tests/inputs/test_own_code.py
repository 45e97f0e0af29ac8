"""The lookup key covers the code that makes, reads or runs in a snapshot, and no other."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ray_ckpt.inputs.own_code import PACKAGE, code_digest, is_covered_by_key

SUFFIXES = (".py", ".so", ".ptx", ".cjs")


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "ray_ckpt")


def edit(path):
    path.write_bytes(path.read_bytes() + b"\n")


def test_an_edit_to_any_covered_file_changes_the_digest(package):
    files = [
        path
        for path in package.rglob("*")
        if path.suffix in SUFFIXES and is_covered_by_key(str(path), str(package))
    ]
    assert {package / "sandbox/supervisor/main.py", package / "serve/inside/runner.py"} < {*files}
    digests = {code_digest.__wrapped__(str(package))}
    assert digests == {code_digest(PACKAGE)}  # wherever it is installed
    for path in files:
        edit(path)
        digests.add(code_digest.__wrapped__(str(package)))
    assert len(digests) == len(files) + 1


def test_a_covered_folder_has_no_file_that_the_digest_leaves_out():
    """Such a file would be neither part of the lookup key nor an input."""
    files = (path for path in Path(PACKAGE).rglob("*") if path.is_file())
    covered = (it for it in files if is_covered_by_key(str(it)) and "__pycache__" not in it.parts)
    assert [it.name for it in covered if it.suffix not in SUFFIXES] == ["py.typed"]


def test_an_edit_is_a_miss_only_if_the_file_is_covered_or_the_engine_imported_it(package, tmp_path):
    (tmp_path / "model.py").write_text("import ray_ckpt.cli\nclass Model: pass")
    script = """
import sys, ray_ckpt
print(ray_ckpt.__file__)
try:
    with ray_ckpt.Engine.start("model:Model", mode=sys.argv[1]) as engine:
        print(engine.info.origin)
except ray_ckpt.CheckpointError as error:
    print(error)
"""

    def start(mode, folder=tmp_path):
        command = [sys.executable, "-c", script, mode]
        file, result = subprocess.check_output(command, cwd=folder, text=True).splitlines()
        assert Path(file).parent == folder / "ray_ckpt"
        return result

    assert start("auto") == "captured"
    imported = package / "cli/__init__.py"
    for folder in ("cli", "gateway", "pool", "bench", "serve/autoscaling"):
        for path in {*(package / folder).rglob("*.py")} - {imported}:
            edit(path)
    assert start("require") == "restored"
    # Another installation has the same lookup key, and the first one's file is still unchanged.
    other = shutil.copytree(package, tmp_path / "other/ray_ckpt")
    shutil.copy(tmp_path / "model.py", other.parent)
    edit(other / "cli/__init__.py")
    assert start("require", other.parent).endswith(f"the file {other}/cli/__init__.py changed")
    edit(imported)
    assert start("require").endswith(f"the file {imported} changed")
    edit(package / "sandbox/supervisor/namespaces.py")
    assert start("require").endswith("the nearest snapshot differs: ray-ckpt code changed")
