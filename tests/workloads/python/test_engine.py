"""Engine: starting, hooks, and the end."""

import os
import subprocess
import sys

import pytest

from ray_ckpt import CheckpointError, Engine
from ray_ckpt.errors import ConfigError, EngineDied
from tests.workloads.python.models import Failing, Forking, Model, Mortal, Refusal


def test_the_second_start_is_a_copy_of_the_first():
    with Engine.start(Model, args=("hi",)) as first:
        assert first.info.origin == "captured", first.info.reason
        token = first.call("get", "token")
    with Engine.start(Model, args=("hi",), mode="require") as second:
        assert (second.info.origin, second.call("get", "token")) == ("restored", token)
        assert second.call("get", "checkpoint_info").origin == "restored"
        events = second.call("get", "events")
        assert events == ["init", "warmup", "before_snapshot", "after_restore"]
    with pytest.raises(CheckpointError, match="argument"):
        Engine.start(Model, args=("other",), mode="require")


def test_a_cold_start_warms_up_and_runs_no_other_hook():
    with Engine.start(Model, mode="off") as engine:
        assert engine.call("get", "events") == ["init", "warmup"]
        assert engine.call("get", "checkpoint_info").origin == "cold"


@pytest.mark.parametrize("hook", ["__init__", "warmup"])
def test_an_error_while_starting_is_the_users_own(hook):
    with pytest.raises(Refusal, match=f"{hook} says 1"):
        Engine.start(Failing, args=(hook,))


def test_after_restore_follows_a_before_snapshot_that_failed():
    with Engine.start(Failing, args=("before_snapshot",)) as engine:
        assert engine.info.origin == "cold"
        assert "before_snapshot says 1" in engine.info.reason
        assert engine.call("get", "events") == ["init", "before_snapshot", "after_restore"]


def test_an_unsteady_canary_means_a_cold_start():
    with Engine.start(Failing, args=("canary",)) as engine:
        assert engine.info.origin == "cold"
        assert "canary" in engine.info.reason


def test_a_forked_child_does_not_prevent_capture():
    with Engine.start(Forking) as engine:
        assert engine.info.origin == "captured", engine.info.reason
        assert engine.call("magnitude", -3) == 3


def test_async_init_and_del_run_once(tmp_path):
    engine = Engine.start(Mortal, kwargs={"path": tmp_path / "log"})
    engine.close()
    engine.close()
    assert (tmp_path / "log").read_text() == "ended\n"
    with pytest.raises(EngineDied, match="closed"):
        engine.call("warmup", 1)


SCRIPT = """
import dataclasses, sys
from ray_ckpt import Engine

class Oops(Exception): ...

@dataclasses.dataclass
class Point:
    x: int

class Model:
    def double(self, point):
        assert isinstance(point, Point)
        return Point(2 * point.x)

    def fail(self):
        raise Oops()

with Engine.start(Model) as engine:
    try:
        engine.call("fail")
    except Oops:
        print(engine.info.origin, engine.call("double", Point(2)) == Point(4))
"""


def run(*argv):
    done = subprocess.run([sys.executable, *argv], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_classes_of_a_script_are_the_same_classes_after_a_restore(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert run(tmp_path / "script.py") == "captured True"
    assert run(tmp_path / "script.py") == "restored True"


def test_a_restore_by_name_imports_neither_the_class_nor_heavy_libraries():
    script = """if True:
        import sys
        from ray_ckpt import Engine
        with Engine.start("tests.workloads.python.models:Model", args=("hi",)) as engine:
            heavy = {"cloudpickle", "numpy", "ray", "fsspec", "typer"}
            heavy.add("tests.workloads.python.models")
            print(engine.info.origin, engine.call("shout", "a"), sorted(heavy & set(sys.modules)))
    """
    assert run("-c", script).startswith("captured A")
    assert run("-c", script) == "restored A []"


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (Model(), {}, "takes a class"),
        ("models.Model", {}, "module:Class"),
        ("os:getcwd", {"mode": "off"}, "Name a class"),
        (Model, {"args": "gpt2"}, r"args=\(value,\)"),
        (Model, {"kwargs": {1: 2}}, "kwargs must be"),
        (Model, {"mode": "on"}, "auto, restore"),
        (Model, {"args": (Model().gate,)}, "cannot be sent"),
    ],
)
def test_bad_input_is_named(target, options, message):
    with pytest.raises(ConfigError, match=message):
        Engine.start(target, **options)


def test_closing_leaves_no_descriptor_behind():
    Engine.start(Model, mode="off").close()
    before = len(os.listdir("/proc/self/fd"))
    Engine.start(Model, mode="off").close()
    assert len(os.listdir("/proc/self/fd")) <= before
