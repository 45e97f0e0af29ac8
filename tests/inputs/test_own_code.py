"""A snapshot holds the code that made it, so any change to ray-ckpt must change the key."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ray_ckpt.inputs.own_code import PACKAGE, code_digest


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "ray_ckpt")


def test_an_edit_to_any_file_changes_the_digest(package):
    files = [path for path in package.rglob("*") if path.suffix in (".py", ".so", ".ptx")]
    assert package / "sandbox/supervisor/main.py" in files
    digests = {code_digest.__wrapped__(str(package))}
    assert digests == {code_digest(PACKAGE)}  # wherever it is installed
    for path in files:
        path.write_bytes(path.read_bytes() + b"\n")
        digests.add(code_digest.__wrapped__(str(package)))
    assert len(digests) == len(files) + 1


def test_an_edit_to_the_supervisor_is_a_miss_that_names_it(package):
    script = """
import ray_ckpt
with ray_ckpt.Engine.start("collections:Counter") as engine:
    print(ray_ckpt.__file__, engine.info.origin, engine.info.reason, sep="\\n")
"""

    def start():
        command = [sys.executable, "-c", script]
        file, *result = subprocess.check_output(command, cwd=package.parent, text=True).splitlines()
        assert Path(file).parent == package
        return result

    assert [start()[0], start()[0]] == ["captured", "restored"]
    with open(package / "sandbox/supervisor/namespaces.py", "a") as file:
        file.write("# edited\n")
    assert start() == ["captured", "the nearest snapshot differs: ray-ckpt code changed"]
