"""What real servers hold when they are captured."""

import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from ray_ckpt import CheckpointError
from ray_ckpt.store.repository import Repository
from tests.support.scripted import Script


def test_clones_share_no_lock_queue_or_shared_memory():
    script = Script("""
        import multiprocessing
        from multiprocessing import shared_memory
        spawn = multiprocessing.get_context('spawn')  # its semaphores keep their names
        lock, queue, count = spawn.Lock(), spawn.Queue(), multiprocessing.Value('i', 7)
        memory = shared_memory.SharedMemory(create=True, size=4096)
        queue.put('from init')

        def use():
            by_name = shared_memory.SharedMemory(memory.name)
            found = lock.acquire(False), queue.get(timeout=60), count.value, by_name.buf[0]
            count.value, memory.buf[0] = 8, 1
            queue.put('from a clone')
            return *found, by_name.buf[0]
    """)
    with ExitStack() as stack:
        for start in (script.captured, script.restored, script.restored, script.restored):
            engine = stack.enter_context(start())
            assert engine.call("get", "use()") == (True, "from init", 7, 0, 1)


def test_a_dump_that_fails_part_way_leaves_nothing_in_the_way_of_the_next(tmp_path, monkeypatch):
    script = Script("""
        import multiprocessing, tempfile
        lock, scratch = multiprocessing.Lock(), tempfile.TemporaryFile()
    """)
    # CRIU calls this when it has written its images and made its links.
    refuse, criu = tmp_path / "refuse", tmp_path / "criu"
    refuse.write_text('#!/bin/sh\n[ "$CRTOOLS_SCRIPT_ACTION" != post-dump ]\n')
    criu.write_text(
        f'#!/bin/sh\n[ "$1" = dump ] && set -- "$@" --action-script "{refuse}"\n'
        f'exec "{os.environ["RAY_CKPT_CRIU"]}" "$@"\n'
    )
    refuse.chmod(0o755), criu.chmod(0o755)
    with monkeypatch.context() as broken:
        broken.setenv("RAY_CKPT_CRIU", str(criu))
        first = script.start()
    with first:
        assert first.info.origin == "cold"
        assert "CRIU could not dump" in first.info.reason
        assert first.call("get", "lock.acquire(False), scratch.write(b'abc')") == (True, 3)
        assert not [path for path in (tmp_path / "store").rglob("*") if path.is_file()]
        later = time.time() + 3600  # a node waits a while before it tries again
        monkeypatch.setattr(time, "time", lambda: later)
        script.capture()
        assert script.restore("lock.acquire(False)")


@pytest.mark.long
def test_libraries_that_would_open_an_io_uring_work():
    script = Script(
        """
        import asyncio, ctypes, datetime, uvloop
        from torch.distributed import TCPStore
        ring = ctypes.CDLL(None).syscall(425, 8, ctypes.create_string_buffer(120))
        loop = uvloop.new_event_loop()
        store = TCPStore('127.0.0.1', 29500, 1, True, datetime.timedelta(seconds=60))
        store.set('key', 'value')
        """,
        network="private",
    )
    script.capture()
    use = "ring, loop.run_until_complete(asyncio.sleep(0.01, 'slept')), store.get('key')"
    assert script.restore(use) == (-1, "slept", b"value")


def test_two_restores_at_once_serve_beside_the_first_replica():
    script = Script("seen = []")
    with script.captured() as first, ThreadPoolExecutor() as pool, ExitStack() as stack:
        starts = [pool.submit(script.restored) for _ in range(2)]
        engines = [first, *(stack.enter_context(start.result()) for start in starts)]
        for number, engine in enumerate(engines):
            engine.call("get", f"seen.append({number})")
        assert [engine.call("get", "seen") for engine in engines] == [[0], [1], [2]]


def test_a_library_replaced_by_one_of_equal_size_is_a_miss_before_criu_starts(folder, monkeypatch):
    library = folder / "libanswer.so"

    def build(answer):
        source = f"int answer() {{ return {answer}; }}".encode()
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, check=True)
        return library.stat().st_size

    script = Script(f"import ctypes; library = ctypes.CDLL({str(library)!r})")
    size = build(1)
    assert script.capture("library.answer()") == 1
    assert build(2) == size
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"libanswer\.so"):
        patch.setenv("RAY_CKPT_CRIU", "/bin/false")
        script.restore()
    assert script.miss("library.answer()") == (f"the file {library} changed", 2)


def test_a_connection_to_the_outside_is_found_closed_and_its_peer_is_named(caplog):
    with socket.create_server(("127.0.0.1", 0)) as database:
        host, port = database.getsockname()
        script = Script(
            f"""
            import socket
            connection = socket.create_connection({(host, port)}, timeout=60)

            def is_closed():
                try:
                    return connection.recv(1) == b''
                except TimeoutError:
                    return False
                except OSError:
                    return True
        """,
            version="1",
        )
        assert script.capture("is_closed()")
        assert f"{host}:{port}" in caplog.text
        assert script.restore("is_closed()")
        assert script.restore(f"socket.create_connection({(host, port)}).send(b'again')") == 5


INNER = """
    import socket
    with socket.create_server(('127.0.0.1', 0)) as server:
        near = socket.create_connection(server.getsockname())
        far = server.accept()[0]
    near.send(b'in flight')
    def works():
        return far.recv(99) == b'in flight' and far.send(b'back') and near.recv(99) == b'back'
"""
BOUND = """
    import socket
    server = socket.socket(socket.{})
    server.bind({!r})
    server.listen()
    def works():
        with socket.socket(server.family) as client:
            client.connect(server.getsockname())
            server.accept()[0].send(b'mine')
            return client.recv(99) == b'mine'
"""


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (INNER, "TCP connection within the engine"),
        (BOUND.format("AF_INET", ("127.0.0.1", 0)), "TCP address 127.0.0.1:"),
        (BOUND.format("AF_UNIX", "\0model-server"), "@model-server"),
    ],
    ids=["inner connection", "port", "abstract socket"],
)
def test_sockets_of_its_own_need_a_private_network_and_the_message_says_so(source, named):
    with Script(source).start() as engine:
        assert engine.info.origin == "cold"
        assert named in engine.info.reason
        assert 'network="private"' in engine.info.reason
        assert engine.call("get", "works()")
    script = Script(source, network="private")
    with script.captured() as first, script.restored() as second:
        assert first.call("get", "works()")
        assert second.call("get", "works()")


def test_mapped_weights_that_are_rewritten_miss_and_that_are_deleted_restore(folder):
    weights = folder / "weights"
    weights.write_bytes(b"one" * 500_000)
    script = Script("""
        import mmap
        with open('weights', 'rb') as file:
            weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    """)
    script.capture()
    with script.restored() as running:
        with weights.open("r+b") as file:
            file.write(b"two" * 500_000)
        assert running.call("get", "weights[-3:]") == b"one"
    assert script.miss("weights[-3:]") == (f"the file {weights} changed", b"two")
    weights.unlink()
    with script.start(mode="require") as engine:
        assert engine.call("get", "token, weights[-3:]") == (script.token, b"two")


def test_a_server_in_child_processes_is_restored_in_a_private_network(folder):
    (folder / "worker.py").write_text(
        "import http.server, os\n"
        "token = os.urandom(8).hex()\n"
        "class Handler(http.server.BaseHTTPRequestHandler):\n"
        "    def do_GET(self):\n"
        "        self.send_response(200, token), self.end_headers()\n"
        "server = http.server.HTTPServer(('127.0.0.1', 8000), Handler)\n"
        "print(flush=True)\n"
        "server.serve_forever()\n"
    )
    source = """
        import http.client, subprocess, sys
        command = ['sh', '-c', '"$0" worker.py; exit', sys.executable]
        child = subprocess.Popen(command, stdout=subprocess.PIPE)
        child.stdout.readline()

        def ask():
            connection = http.client.HTTPConnection('127.0.0.1', 8000)
            connection.request('GET', '/')
            return connection.getresponse().reason
    """
    script = Script(source, network="private")
    with script.captured() as first, script.restored() as second:
        assert first.call("get", "ask()") == second.call("get", "ask()")
    assert [m.facts["processes"] for m in Repository(os.environ["RAY_CKPT_STORE"]).manifests()] == [
        3
    ]
    with (folder / "worker.py").open("a") as file:
        file.write("# edited\n")
    with pytest.raises(CheckpointError, match=r"worker\.py changed"):
        script.restore()
