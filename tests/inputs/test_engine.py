"""Never stale, and no needless miss, through Engine and real CRIU."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ray_ckpt import Engine
from ray_ckpt.errors import Damaged, NoSnapshot
from tests.support.scripted import Script
from tests.support.snapshots import flipped

pytestmark = pytest.mark.usefixtures("folder")


def test_each_content_of_a_file_has_its_own_snapshot(folder):
    data, script = folder / "weights", Script("value = open('weights').read()")
    data.write_text("one")
    script.capture()
    first = script.token
    data.write_text("two")
    assert script.miss("value") == (f"the file {data} changed", "two")
    assert script.restore("value") == "two"
    data.write_text("one")
    script.token = first
    assert script.restore("value") == "one"


RESTLESS = """
import threading, time
value = open("weights").read()
open(f"MARK-{value}", "w").close()

def leave_a_mark():
    while True:
        os.utime(f"MARK-{value}")
        time.sleep(0.001)

threading.Thread(target=leave_a_mark, daemon=True).start()
"""


def test_nothing_of_an_outdated_snapshot_runs(folder, tmp_path, store_in_ram):
    (data := folder / "weights").write_text("one")
    script = Script(RESTLESS.replace("MARK", str(tmp_path / "mark")))
    script.capture()
    data.write_text("two")
    mark = tmp_path / "mark-one"
    os.utime(mark, (0, 0))
    for restored_in_vain in (True, False):
        with script.start(mode="restore") as engine:
            assert ("criu" in engine.info.timings) == restored_in_vain
            assert (engine.info.origin, engine.call("get", "value")) == ("cold", "two")
            assert "weights changed" in engine.info.reason
    assert mark.stat().st_mtime == 0
    data.write_text("one")
    for checked_beside_criu in (False, True):
        with script.restored() as engine:
            assert ("lookup.inputs" in engine.info.timings) == checked_beside_criu


def test_a_thread_that_rewrites_a_file_through_the_dump_does_not_spoil_the_snapshot(
    folder, tmp_path
):
    """The recorder copies the file before each write, so the dump often meets it doing that."""
    (folder / "weights").write_text("one")
    source = RESTLESS.replace("MARK", str(tmp_path / "mark")).replace("time.sleep(0.001)", "pass")
    for attempt in range(3):
        script = Script(source, version=str(attempt))
        script.capture()
        assert script.restore("value") == "one"


def test_nothing_runs_if_pages_that_are_filled_during_the_check_are_damaged(
    folder, tmp_path, store_in_ram
):
    (folder / "weights").write_text("one")
    script = Script(RESTLESS.replace("MARK", str(tmp_path / "mark")))
    script.capture()
    os.utime(mark := tmp_path / "mark-one", (0, 0))
    (pages,) = store_in_ram.rglob("pages*.blob")
    pages.write_bytes(flipped(pages.read_bytes(), pages.stat().st_size - 1))
    with pytest.raises(Damaged, match="pages-0 is damaged"):
        script.restore()
    assert mark.stat().st_mtime == 0


@pytest.mark.parametrize("blob", ["image", "pages"])
def test_an_outdated_snapshot_is_a_miss_even_if_it_cannot_be_restored(folder, store_in_ram, blob):
    (data := folder / "weights").write_text("one")
    script = Script("value = open('weights').read()")
    script.capture()
    data.write_text("two")
    os.truncate(next(store_in_ram.rglob(f"{blob}*.blob")), 1)
    assert script.miss("value") == (f"the file {data} changed", "two")


def test_an_outdated_snapshot_does_not_make_its_log_again(folder, tmp_path, store_in_ram):
    (data := folder / "weights").write_text("one")
    log = tmp_path / "out.log"
    script = Script(f"value, log = open('weights').read(), open({str(log)!r}, 'a')")
    script.capture()
    data.write_text("two")
    log.unlink()
    with pytest.raises(NoSnapshot, match="weights changed"):
        script.start(mode="require")
    assert not log.exists()


def test_a_variable_that_was_read_is_followed_and_others_are_not(monkeypatch):
    script = Script("value = os.environ.get('FLAVOUR')")
    script.capture()
    monkeypatch.setenv("UNREAD", "1")
    assert script.restore("value") is None
    monkeypatch.setenv("FLAVOUR", "mint")
    assert script.miss("value") == ("the environment variable FLAVOUR is now set", "mint")


def test_code_may_move_but_not_change(folder, monkeypatch):
    (folder / "shop").mkdir()
    for name, text in {"__init__": "value = 1", "late": "value = 2"}.items():
        (folder / f"shop/{name}.py").write_text(text)
    script = Script("from shop import value")
    with monkeypatch.context() as first:
        first.syspath_prepend(folder)
        script.capture()
    moved = folder.rename(folder.with_name("release-2"))
    monkeypatch.chdir(moved)
    monkeypatch.syspath_prepend(moved)
    assert script.restore("value, __import__('shop.late').late.value") == (1, 2)
    (moved / "shop/__init__.py").write_text("value = 33")
    assert script.miss("value") == (f"the file {moved}/shop/__init__.py changed", 33)


def test_what_a_clone_reads_later_is_not_recorded_or_slowed(folder):
    script = Script("")
    script.capture()
    (folder / "request").write_text("one")
    look = "open('request').read(), os.listdir(os.environ['RAY_CKPT_RUN_DIR']), repr(os.listdir)"
    text, kept, listdir = script.restore(look)
    assert (text, listdir) == ("one", "<built-in function listdir>")
    assert not [name for name in kept if name.startswith("inputs")]


def test_a_file_that_changes_during_initialisation_is_captured_on_the_next_start(folder):
    data = folder / "weights"
    data.write_text("one")
    script = Script("""
        import subprocess
        value = open('weights').read()
        if value == 'one':
            subprocess.run(['/bin/sh', '-c', 'printf two > weights'], env={})
    """)
    with script.start() as engine:
        assert (engine.info.origin, engine.call("get", "value")) == ("cold", "one")
        assert f"{data} changed while the engine was starting" in engine.info.reason
    assert script.capture("value") == "two"


@pytest.mark.parametrize("warm", [False, True], ids=["compiled now", "compiled before"])
def test_a_library_from_a_compile_cache_travels_in_the_snapshot(warm, tmp_path, monkeypatch):
    cache = tmp_path / "site-packages/kernels"  # a place that looks like installed software
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    script = Script("""
        import ctypes, subprocess
        path = os.environ['TRITON_CACHE_DIR'] + '/abc/cuda_utils.so'
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path))
            source = b'int answer() { return 42; }'
            subprocess.run(['cc', '-shared', '-xc', '-', '-o', path], input=source, check=True)
        library = ctypes.CDLL(path)
    """)
    if warm:
        script.start(mode="off").close()
    script.capture()
    shutil.rmtree(cache)
    assert script.restore("library.answer()") == 42


def test_depends_on_pins_what_cannot_be_seen(folder):
    (folder / "revision").write_text("one")
    script = Script("", depends_on=folder / "revision")
    script.capture()
    script.restore()
    (folder / "revision").write_text("two")
    assert f"depends_on {folder}/revision changed" in script.miss()[0]


def test_an_argument_without_an_encoding_means_a_cold_start_that_says_so():
    class Model:
        def __init__(self, marker):
            pass

    with Engine.start(Model, (object(),)) as engine:
        assert engine.info.origin == "cold"
        assert "argument marker has no canonical encoding" in engine.info.reason


MAIN = """
import json, os
from ray_ckpt import CheckpointError, Engine

SCALE = 2

class Model:
    def __init__(self, size, names):
        self.answer = [size * SCALE, os.urandom(8).hex()]

    def get(self):
        return self.answer

with Engine.start(Model, (3, {"a", "b", "c"})) as engine:
    print(json.dumps([engine.info.reason, *engine.call("get")]))
"""


def test_a_script_is_known_by_what_its_class_does(folder):
    def run(name, source):
        (folder / name).write_text(source)
        return json.loads(subprocess.check_output([sys.executable, name]))

    token = run("first.py", MAIN)[2]
    respelt = MAIN.replace('(3, {"a", "b", "c"})', 'kwargs={"names": {"c", "b", "a"}, "size": 3}')
    assert run("second.py", f"# A remark.\n{respelt}") == [None, 6, token]
    reason, answer, _ = run("first.py", MAIN.replace("SCALE = 2", "SCALE = 5"))
    assert (reason, answer) == ("the nearest snapshot differs: global SCALE changed", 15)


def test_a_child_whose_path_is_made_from_sys_path_does_not_make_the_folder_an_input(folder):
    """As torch's compiler starts its children."""
    script = Script(
        "import subprocess, sys\n"
        "env = {**os.environ, 'PYTHONPATH': ':'.join(sys.path)}\n"
        "value = subprocess.call([sys.executable, '-c', 'import colorsys'], env=env)"
    )
    script.capture()
    (folder / "notes.txt").write_text("")
    assert script.restore("value") == 0


def test_a_loop_that_repeats_one_use_of_a_file_saves_no_stack_twice(folder):
    """Saved stacks stay in a snapshot as freed memory, and imports repeat thousands of uses."""
    (folder / "weights").write_text("one")
    script = Script(
        "import sys\n"
        "for _ in range(1000):\n"
        "    os.stat('weights')\n"
        "os.stat('weights')\n"
        "value = sum(use[1] == b'weights' for use in sys._ray_ckpt_stacks)"
    )
    script.capture()
    # Python 3.11 optimises the loop's call after a few rounds, which gives it a second position.
    assert script.restore("value") in (2, 3)
