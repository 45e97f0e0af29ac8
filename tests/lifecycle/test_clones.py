"""Clones differ where they must."""

import json
import subprocess
import sys
import time

from tests.support.scripted import Script


def test_a_clone_sees_its_own_port_and_environment(monkeypatch):
    script = Script("""
        os.environ['SET_BY_INIT'] = os.environ['PORT']
        def after_restore():
            global port
            port = os.environ['PORT']
    """)
    monkeypatch.setenv("PORT", "8001"), monkeypatch.setenv("GONE", "1")
    script.capture()
    monkeypatch.setenv("PORT", "8002"), monkeypatch.setenv("NEW", "2"), monkeypatch.delenv("GONE")
    names = "[os.getenv(name) for name in ('NEW', 'GONE', 'SET_BY_INIT')]"
    child = "os.popen('echo $PORT').read()"
    assert script.restore(f"port, {names}, {child}") == ("8002", ["2", None, "8001"], "8002\n")


DRAW = """
    import multiprocessing, numpy, random, ssl, tempfile, torch, uuid
    context = ssl.create_default_context()

    def draw():
        sent = ssl.MemoryBIO()
        try:
            context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname='localhost').do_handshake()
        except ssl.SSLWantReadError:
            pass
        numbers = random.random(), numpy.random.rand(), torch.rand(2).tolist()
        return *numbers, tempfile.mktemp(), uuid.uuid4(), sent.read()[11:43]

    def seed(number):
        random.seed(number), numpy.random.seed(number), torch.manual_seed(number)

    def canary():
        seed(0)
        return draw()[:3]

    def after_restore():
        if 'SEED' in os.environ:
            seed(int(os.environ['SEED']))
"""


def test_clones_draw_differently_after_a_seeding_canary_unless_seeded_on_purpose(monkeypatch):
    script = Script(DRAW)
    draws = [script.capture("draw()"), script.restore("draw()"), script.restore("draw()")]
    for kind in zip(*draws, strict=True):
        assert len(set(map(repr, kind))) == 3
    monkeypatch.setenv("SEED", "5")
    first, second = script.restore("draw()"), script.restore("draw()")
    assert first[:3] == second[:3]
    assert first[-1] != second[-1]


def test_child_processes_of_clones_draw_differently():
    script = Script("""
        import multiprocessing, random
        pool = multiprocessing.get_context('fork').Pool(1)
    """)
    draw = "pool.apply(eval, ['__import__(\"random\").random()'])"
    assert len({script.capture(draw), script.restore(draw), script.restore(draw)}) == 3


CLOCK = """
    import threading, time
    began, longest, fired = time.monotonic(), 0, threading.Event()

    def watchdog():
        global longest
        last = time.monotonic()
        while not time.sleep(0.02):
            last, before = time.monotonic(), last
            longest = max(longest, abs(last - before))

    def report():
        threading.Timer(0.1, fired.set).start()
        return time.monotonic() - began, fired.wait(60), longest, time.time()

    threading.Thread(target=watchdog, daemon=True).start()
"""


def test_monotonic_time_runs_on_smoothly_whatever_the_uptime_of_the_host(pytestconfig):
    def on_host(uptime, step, token=None):
        program = (
            "import json; from tests.support.scripted import Script;"
            f"script = Script({CLOCK!r}); script.token = {token!r};"
            f"print(json.dumps([script.{step}('report()'), script.token]))"
        )
        clocks = ["unshare", "--time", "--fork", f"--monotonic={uptime}", f"--boottime={uptime}"]
        command = [*clocks, sys.executable, "-c", program]
        return json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))

    month = 30 * 86400
    _, token = on_host(month, "capture")
    for uptime in (0, 2 * month):
        before = time.time()
        (age, fired, longest, wall), _ = on_host(uptime, "restore", token)
        assert 0 < age < 600
        assert fired
        assert longest < 600
        assert before < wall < time.time()
