"""The "outside" here is a made-up interface in a network namespace of the test's own."""

import os
import socket
import subprocess
import threading

import pytest

from ray_ckpt import Engine
from ray_ckpt.process import sandbox
from ray_ckpt.process.init import linux
from tests.process.subjects import Plain

OUTSIDE = "192.0.2.1"


@pytest.fixture
def outside():
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    linux.unshare(linux.NEWNET)
    try:
        for command in (
            "link set lo up",
            "tuntap add wan mode tap",
            f"address add {OUTSIDE}/24 dev wan",
            "link set wan up",
            "route add default via 192.0.2.2",
        ):
            subprocess.run(["ip", *command.split()], check=True)
        with socket.create_server(("", 0)) as server:
            threading.Thread(target=greet, args=(server,), daemon=True).start()
            yield server.getsockname()[1]
            server.shutdown(socket.SHUT_RDWR)
    finally:
        linux.setns(home)
        os.close(home)


def greet(server):
    try:
        while True:
            with server.accept()[0] as caller:
                caller.sendall(b"hello")
                caller.recv(1)
    except OSError:
        pass


def fetch(host, port):
    return f"socket.create_connection(({host!r}, {port}), 30).recv(5)"


@pytest.mark.parametrize("network", ["host", "private"])
def test_a_restored_engine_reaches_the_network(network, outside):
    with Engine.start(Plain, network=network) as first:
        assert first.info.origin == "captured", first.info.reason
        with Engine.start(Plain, network=network, mode="require") as second:
            for engine in (first, second):
                assert engine.call("run", fetch(OUTSIDE, outside)) == b"hello"
            host = "169.254.2.2" if network == "private" else "127.0.0.1"
            assert second.call("run", fetch(host, outside)) == b"hello"


def test_without_pasta_it_serves_and_says_what_to_install(monkeypatch, caplog):
    monkeypatch.setattr(sandbox, "find_program", lambda name: None)
    with Engine.start(Plain, network="private") as engine:
        assert engine.info.origin == "captured"
    (line,) = [message for message in caplog.messages if "no way out" in message]
    assert "apt-get install passt" in line
