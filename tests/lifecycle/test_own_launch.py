"""A copy has the settings, host name, counters and random numbers of its own launch."""

import json
import logging
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ray_ckpt.errors import NoSnapshot, RestoreFailed
from ray_ckpt.lifecycle import restore
from ray_ckpt.lifecycle.inside import generators
from ray_ckpt.lifecycle.tree import Tree
from tests.support.scripted import Script

OWNER = """
import json, os, resource, socket, sys
from tests.support.scripted import Script
exec(sys.argv[1])
with Script(sys.argv[2]).start() as engine:
    print(json.dumps([engine.info.origin, engine.call("get", sys.argv[3]), engine.info.reason]))
"""


def launch(settings, source, expression, wrapper=()):
    """From a process of its own, which may change what a test process cannot undo."""
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    argv = [*wrapper, sys.executable, "-c", OWNER, settings, textwrap.dedent(source), expression]
    done = subprocess.run(argv, env=env, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)
    return json.loads(done.stdout)


SETTINGS = (
    "os.umask(0o77); os.nice(3); open('/proc/self/oom_score_adj', 'w').write('400');"
    "resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))"
)
ASK = (
    "os.umask(0), os.nice(0), open('/proc/self/oom_score_adj').read(),"
    "resource.getrlimit(resource.RLIMIT_NOFILE)"
)


def test_a_copy_has_the_umask_priority_and_limits_of_its_launch():
    assert launch("", "import resource", "0")[0] == "captured"
    expected = [0o77, os.nice(0) + 3, "400\n", [200, 300]]
    assert launch(SETTINGS, "import resource", ASK) == ["restored", expected, None]


def test_a_setting_that_initialisation_asked_for_is_an_input():
    source = "value = os.umask(0)"
    assert launch("os.umask(0o22)", source, "value")[:2] == ["captured", 0o22]
    origin, value, reason = launch("os.umask(0o77)", source, "value")
    assert (origin, value) == ("captured", 0o77) and "umask" in reason


def test_a_copy_has_its_own_host_name():
    own_name = ["unshare", "--uts"] if os.geteuid() == 0 else pytest.skip("needs root")
    for name, origin in [("builder", "captured"), ("worker", "restored")]:
        source, settings = "import platform; platform.machine()", f"socket.sethostname({name!r})"
        assert launch(settings, source, "platform.node()", own_name)[:2] == [origin, name]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_thread_pools_fit_the_cores_of_the_launch():
    one, two = (f"os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[:n]})" for n in (1, 2))
    source = """
        import ctypes, numpy
        (path,) = {line.split()[-1] for line in open('/proc/self/maps') if 'openblas' in line}
        threads = ctypes.CDLL(path).scipy_openblas_get_num_threads64_
    """
    assert launch(one, source, "threads()")[:2] == ["captured", 1]
    origin, threads, reason = launch(two, source, "threads()")
    assert (origin, threads) == ("captured", 2) and "number of cores" in reason
    assert launch(one, source, "threads()")[:2] == ["restored", 1]


@pytest.mark.parametrize("counted_at_start", [False, True])
def test_copies_count_into_one_prometheus_folder(counted_at_start, tmp_path, monkeypatch):
    from prometheus_client import CollectorRegistry, multiprocess

    (folder := tmp_path / "metrics").mkdir()
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(folder))
    script = Script(f"""
        from prometheus_client import Counter
        calls = Counter('calls', '', ['kind'])
        {counted_at_start} and calls.labels('all').inc(100)
    """)
    with script.captured() as first, script.restored() as second:
        for engine in [first, second] * 5:
            engine.call("get", "calls.labels('all').inc()")
    multiprocess.MultiProcessCollector(registry := CollectorRegistry(), str(folder))
    assert registry.get_sample_value("calls_total", {"kind": "all"}) == 10 + 200 * counted_at_start


def test_generators_without_a_seed_differ_and_seeded_ones_stay(caplog):
    script = Script("""
        import numpy, random
        unseeded = [random.Random(), numpy.random.default_rng(), numpy.random.RandomState()]
        seeded = [random.Random(1), numpy.random.default_rng(1), numpy.random.RandomState(1)]
        seeded += [late := random.Random(), copied := numpy.random.default_rng()]
        late.seed(2)
        copied.bit_generator.state = numpy.random.PCG64(3).state
        [it.random() for it in unseeded[:2]]
    """)
    draw = "[[it.random() for it in some] for some in (unseeded, seeded)]"
    first, second = script.capture(draw), script.restore(draw)
    assert not set(first[0]) & set(second[0])
    with script.start(mode="off") as cold:
        assert first[1] == second[1] == cold.call("get", draw)[1]
    warned = [it.getMessage() for it in caplog.records if it.levelno == logging.WARNING]
    assert warned == []


def run_early(monkeypatch, statements):
    """Have each restored copy run the next statement before it gets the launch's variables."""
    adopt_launch = restore._adopt_launch

    def run_first(start, tree, *args, **kwargs):
        tree.main.call(exec, f"import ctypes, os; {statements.pop(0)}", {})
        adopt_launch(start, tree, *args, **kwargs)

    monkeypatch.setattr(restore, "_adopt_launch", run_first)


def test_a_copy_that_read_a_variable_before_it_had_the_new_value_does_not_serve(monkeypatch):
    script = Script("import ctypes")
    script.capture()
    by_name = "os.getenv('IN_PYTHON'), ctypes.CDLL(None).getenv(b'IN_C'), os.getenv('SAME')"
    reads = ["os.environ.copy()", by_name, by_name, "os.getenv('SAME')"]
    run_early(monkeypatch, reads)
    for name in ("IN_PYTHON", "IN_C", "UNREAD"):
        monkeypatch.setenv(name, "new")
    with pytest.raises(RestoreFailed, match="read IN_C, IN_PYTHON from the environment"):
        script.restore()
    assert script.restore("os.environ['IN_PYTHON']") == "new"
    assert not reads


def test_a_copy_whose_child_inherited_an_old_variable_does_not_serve(monkeypatch):
    monkeypatch.setenv("POD_NAME", "first")
    script = Script("import subprocess", ignore=["IGNORED"])
    script.capture()
    child = "import subprocess; subprocess.run(['true'])"
    run_early(monkeypatch, statements := [child] * 4 + ["pass"])
    monkeypatch.setenv("IGNORED", "new")
    monkeypatch.setenv("TERM", "new")
    script.restore()
    monkeypatch.setenv("POD_NAME", "second")
    with pytest.raises(RestoreFailed, match="read POD_NAME from the environment"):
        script.restore()
    assert script.restore("subprocess.getoutput('echo $POD_NAME')") == "second"
    assert not statements


def test_proc_environ_shows_the_variables_of_the_launch(monkeypatch):
    for name in ("ROTATED", "REMOVED", "OVERRIDDEN"):
        monkeypatch.setenv(name, "of the capture")
    script = Script("""
        import psutil, subprocess, sys
        def start(code, *wrapper):
            argv = [*wrapper, sys.executable, '-c', f'{code}; print(flush=True); input()']
            child = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            child.stdout.readline()
            return child
        def read(process):
            with open(f'/proc/{process}/environ') as file:
                return file.read()
        worker = start('pass', 'env', 'OVERRIDDEN=by the parent')
        # This erases the variables as setproctitle does.
        titled = start(
            'import ctypes; start, end = map(int, open("/proc/self/stat").read().split()[49:51]);'
            'ctypes.memset(start, 0, end - start)'
        )
    """)
    script.capture()
    monkeypatch.setenv("ROTATED", rotated := "longer than before " * 1000)
    monkeypatch.setenv("ADDED", "new")
    monkeypatch.delenv("REMOVED")
    with script.restored() as copy:
        for pid, overridden in [("", "of the capture"), ("worker.pid", "by the parent")]:
            shown = copy.call("get", f"psutil.Process({pid}).environ()")
            found = [shown.get(name) for name in ("ROTATED", "ADDED", "REMOVED", "OVERRIDDEN")]
            assert found == [rotated, "new", None, overridden]
        assert f"\0ROTATED={rotated}\0" in copy.call("get", "read('thread-self')")
        assert set(copy.call("get", "read(titled.pid)")) == {"\0"}


def test_all_variables_count_beside_a_process_that_cannot_be_given_new_ones(monkeypatch):
    monkeypatch.setenv("FLAVOUR", "vanilla")
    script = Script("import subprocess; child = subprocess.Popen(['sleep', 'infinity'])")
    script.capture()
    monkeypatch.setenv("FLAVOUR", "mint")
    with pytest.raises(NoSnapshot, match=r"FLAVOUR changed\. .* is not Python"):
        script.restore()


def test_a_worker_that_is_forked_while_the_seeds_are_listed_is_reseeded(monkeypatch):
    script = Script("""
        import multiprocessing, random
        ours, theirs = multiprocessing.Pipe()
        if not os.fork():
            theirs.send("started")
            while theirs.recv():
                theirs.send(random.random())
        ours.recv()
    """)
    call_all = Tree.call_all

    def miss_the_worker_once(tree, function, *args):
        if function is not generators.list_seeds:
            return call_all(tree, function, *args)
        monkeypatch.setattr(Tree, "call_all", call_all)
        return [tree.main.call(function)]

    monkeypatch.setattr(Tree, "call_all", miss_the_worker_once)
    draw = "ours.send(True) or ours.recv()"
    assert script.capture(draw) != script.restore(draw)
    assert Tree.call_all is call_all
