"""The "outside" here is a made-up interface in a network namespace of the test's own."""

import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

import pytest

from ray_ckpt import Engine
from ray_ckpt.sandbox import client
from ray_ckpt.sandbox.supervisor import linux
from tests.sandbox.test_containers import documented_capabilities
from tests.support.container import inside
from tests.support.subjects import Plain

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
    monkeypatch.setattr(client, "find_program", lambda name: None)
    with Engine.start(Plain, network="private") as engine:
        assert engine.info.origin == "captured"
    (line,) = [message for message in caplog.messages if "cannot reach the outside" in message]
    assert "ray-ckpt setup" in line


def in_a_pod_without_tun(work, code, *flags):
    preamble = "from ray_ckpt import Engine; from tests.support.subjects import Plain\n"
    command = [*inside("--work", work, "--no-tun", *flags), sys.executable, "-c", preamble + code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_a_pod_without_the_node_of_tun_reaches_the_network(outside, tmp_path):
    code = f"""
with Engine.start(Plain, network="private") as engine:
    print(engine.info.origin, engine.call("run", {fetch(OUTSIDE, outside)!r}))
    print(engine.call("run", "os.path.exists('/dev/net')"))
"""
    assert in_a_pod_without_tun(tmp_path, code) == "captured b'hello'\nFalse\n"


def test_a_pod_that_may_not_use_tun_is_told_the_setting_and_the_true_reason(tmp_path):
    undumpable = "import ctypes; assert ctypes.CDLL(None).syscall(323, 0) > 0"  # a userfaultfd
    code = f"""
from tests.support.scripted import Script
with Script({undumpable!r}, network="private").start() as engine:
    print(engine.info.reason)
"""
    said = in_a_pod_without_tun(
        tmp_path, code, "--capabilities", ",".join(documented_capabilities())
    )
    assert "--device /dev/net/tun" in said
    (reason,) = [line for line in said.splitlines() if line.startswith("cannot snapshot")]
    assert "CRIU could not dump" in reason
    assert "tun" not in reason


def test_pasta_opens_its_namespace_where_debians_apparmor_profile_allows(tmp_path, monkeypatch):
    """No kernel here enforces the profile, so its rules are matched by hand."""
    profile = Path("/etc/apparmor.d/abstractions/pasta").read_text()
    rules = re.findall(r"^ *(@\{run\}\S+)\s+rw?,", profile, re.MULTILINE)
    allowed = [rule.replace("@{run}", "/run").replace("@{uid}", "0") for rule in rules]
    (pasta := tmp_path / "pasta").write_text('#!/bin/sh\necho "$@"; exit 1\n')
    pasta.chmod(0o755)
    monkeypatch.setattr(client, "find_program", lambda name: str(pasta))
    with closing(client.Sandbox(isolated=True, private_network=True)) as sandbox:
        path = re.search(r"--netns (\S+)", sandbox.network_problem())[1]
    assert any(fnmatch(path, rule) for rule in allowed)
    assert not os.path.exists(path)
