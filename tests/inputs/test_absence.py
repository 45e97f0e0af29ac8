"""A deleted file is forgiven only where a cold start could not have done without it."""

import shutil

import pytest

PRELUDE = """
import contextlib, glob, os, subprocess
from pathlib import Path
import library
open('base/weights.bin').read()
"""
LIBRARY = """
import os
def load(folder):
    if os.path.isdir(folder):
        try:
            return [open(f'{folder}/{name}').read() for name in sorted(os.listdir(folder))]
        except OSError:
            return None
def settings(path):
    return os.path.exists(path) and open(path).read()
"""
OPTIONAL = {
    "a check of the folder": "if os.path.isdir('lora'): open('lora/adapter.bin').read()",
    "a check of the file": "if Path('lora/adapter.bin').exists(): open('lora/adapter.bin').read()",
    "a check before a library": "if os.path.isdir('lora'): library.load('lora')",
    "a pattern": "[open(path).read() for path in glob.glob('lora/*.bin')]",
    "a choice of path": "open('lora/adapter.bin' if os.path.isdir('lora') else 'base/weights.bin')",
    "a listing": "if glob.glob('lora/*'): open('lora/adapter.bin').read()",
    "try": "try: open('lora/adapter.bin').read()\nexcept OSError: pass",
    "try around a library": "try: library.load('lora')\nexcept Exception: print('no adapter')",
    "try in a caller": "def load(): open('lora/adapter.bin').read()\ntry: load()\nexcept: pass",
    "try around with": "try:\n with open('lora/adapter.bin') as file: file.read()\nexcept: pass",
    "suppress": "with contextlib.suppress(OSError): Path('lora/adapter.bin').read_bytes()",
    "native code under try": "import safetensors\n"
    "try: safetensors.safe_open('lora/a.safetensors', 'np')\nexcept FileNotFoundError: pass",
    "a library's settings": "library.settings('lora/settings.json')",
    "a marker": "if os.path.exists('lora/settings.json'): open('lora/adapter.bin').read()",
    "a library's check": "import fsspec\n"
    "if fsspec.filesystem('file').exists('lora/adapter.bin'): open('lora/adapter.bin').read()",
    "its size under try": "try: size = os.path.getsize('lora/adapter.bin')\n"
    "except OSError: size = 0\nif size: open('lora/adapter.bin').read()",
    "configparser": "import configparser; configparser.ConfigParser().read('lora/empty.ini')",
    "a thread": "import threading\n"
    "(t := threading.Thread(target=lambda: open('lora/adapter.bin'))).start(); t.join()",
    "a task": "import asyncio\nasync def load(): open('lora/adapter.bin')\n"
    "async def main(): await asyncio.gather(load(), return_exceptions=True)\n"
    "def run(): asyncio.run(main())\nrun()",
    "a context manager": "@contextlib.contextmanager\ndef optional():\n try: yield\n"
    " except OSError: pass\nwith optional(): open('lora/adapter.bin')",
    "a child's test": "os.system('[ -d lora ] && cat lora/adapter.bin')",
}
NEEDED = {
    "open": "open('lora/adapter.bin').read()",
    "with": "with open('lora/adapter.bin') as file: file.read()",
    "a library": "library.load('lora')",
    "shards": "[open(path) for path in glob.glob('lora/*.bin')]; open('lora/settings.json')",
    "a resolved path": "(Path('lora').resolve() / 'adapter.bin').read_bytes()",
    "assert": "assert os.path.isdir('lora'); library.load('lora')",
    "a check that raises": "if not Path('lora').exists(): raise OSError\nlibrary.load('lora')",
    "a handler that raises": "try: library.load('lora')\nexcept OSError as e: print(e); raise",
    "a check that exits": "if not os.path.isdir('lora'): exit('no lora')\nlibrary.load('lora')",
    "its size": "print(Path('lora/adapter.bin').stat().st_size); open('lora/adapter.bin')",
    "asyncio.run": "import asyncio\nasync def main(): library.load('lora')\nasyncio.run(main())",
    "finally": "try: library.load('lora')\nfinally: print('done')",
    "native code": "import safetensors; safetensors.safe_open('lora/a.safetensors', 'np')",
}


@pytest.fixture
def deleting_lora(project):
    def change(source):
        for name in ("base/weights.bin", "lora/adapter.bin", "lora/settings.json"):
            project.write(name)
        project.write("lora/a.safetensors", "\2\0\0\0\0\0\0\0{}")
        project.write("lora/empty.ini", "")
        project.library(LIBRARY)
        project.record(PRELUDE + source)
        shutil.rmtree(project.folder / "lora")
        return project.change()

    return change


@pytest.mark.parametrize("source", OPTIONAL.values(), ids=OPTIONAL)
def test_deleting_what_a_cold_start_would_do_without_is_a_miss(deleting_lora, source):
    change = deleting_lora(source)
    assert "/lora" in change and "is gone" in change


@pytest.mark.parametrize("source", NEEDED.values(), ids=NEEDED)
def test_a_node_may_lack_what_a_cold_start_would_fail_without(deleting_lora, source):
    assert deleting_lora(source) is None


@pytest.mark.parametrize("listing", ["glob.glob('out/*')", "Path('out').iterdir()"])
def test_removing_the_only_checkpoint_is_not_like_an_empty_mount_point(project, listing):
    weights = project.write("out/checkpoint-1/weights.bin")
    project.record(
        f"import glob; from pathlib import Path\nfor it in {listing}: open(f'{{it}}/weights.bin')"
    )
    shutil.rmtree(weights.parent)
    assert "is gone" in project.change()


def test_an_override_counts_even_on_a_node_without_the_weights(project):
    project.write("base/weights.bin"), project.write("app.txt")
    override = project.write("override.json")
    project.record("open('base/weights.bin')\ntry: open('override.json')\nexcept OSError: pass")
    shutil.rmtree(project.folder / "base")
    assert project.change() is None
    override.unlink()
    assert f"{override} is gone" in project.change()


def test_optional_files_may_be_absent_with_the_volume_that_holds_the_weights(project):
    project.write("volume/base/weights.bin"), project.write("volume/lora/adapter.bin")
    project.record("""
        import os
        open('volume/base/weights.bin')
        os.path.isdir('volume/lora') and open('volume/lora/adapter.bin')
    """)
    shutil.rmtree(project.folder / "volume")
    assert project.change() is None
    (project.folder / "volume").mkdir()
    assert project.change() is None


def test_an_override_that_the_next_release_lacks_is_a_miss(project):
    project.write("override.json")
    project.write(
        "app.py",
        """
        import os
        try: open(os.path.dirname(__file__) + '/override.json').read()
        except OSError: pass
        """,
    )
    project.record("import app")
    release = shutil.copytree(project.folder, project.top / "release")
    assert project.change(cwd=release, modules=[release]) is None
    (release / "override.json").unlink()
    assert f"{release}/override.json is gone" in project.change(cwd=release, modules=[release])


def test_a_deleted_credential_is_a_miss(project):
    token = project.write("secrets/token")
    project.record("open('secrets/token').read()")
    shutil.rmtree(token.parent)
    assert f"{token} is gone" in project.change()
