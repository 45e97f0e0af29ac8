"""A restored program finds itself at /proc/self/exe, as it does after a cold start."""

import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.ports import free_port
from tests.support.scripted import Script
from tests.workloads.command.launches import Launch

COMMANDS = {
    "direct": ["./release 1/server"],
    "link": ["./current"],
    "shell": ["sh", "-c", '"./release 1/server" "$1"; exit', "sh"],
}


def ask(launch):
    with socket.create_connection(("127.0.0.1", launch.port), 30) as sock, sock.makefile() as reply:
        sock.sendall(b"?")
        return reply.read().splitlines()


@pytest.mark.parametrize(
    "way",
    ["link", "shell", *(pytest.param(way, marks=pytest.mark.long) for way in ("direct", "static"))],
)
def test_a_server_knows_its_path_and_runs_itself_again(way, folder):
    (program := folder / "release 1/server").parent.mkdir()
    source = Path(__file__).with_name("finds_itself.c")
    subprocess.run(["cc", "-o", program, source, *["-static"] * (way == "static")], check=True)
    (folder / "current").symlink_to(program)
    port = free_port()
    words = ["--port", port, "--listen=127.0.0.1:0", "--", *COMMANDS.get(way, [program]), port]
    if way == "static":  # its random generators cannot be seen, so it would be started cold
        words.insert(0, "--ignore=random:server")
    with Launch(*words) as first, Launch("--mode=require", *words) as copy:
        assert first.origin == "captured", first.log
        born, *paths = ask(first)
        assert paths == [str(program)] * 2
        assert ask(copy) == [born, *paths]


def test_a_child_of_a_class_keeps_its_path_and_a_changed_program_is_a_miss(folder):
    program = shutil.copy(shutil.which("cat"), folder / "helper")
    script = Script("""
        import subprocess
        child = subprocess.Popen(['./helper'], stdin=subprocess.PIPE)
    """)
    path_of_child = "os.readlink(f'/proc/{child.pid}/exe')"
    assert script.capture(path_of_child) == script.restore(path_of_child) == str(program)
    with open(program, "ab") as file:
        file.write(b"another build")
    reason, path = script.miss(path_of_child)
    assert (f"{program} changed" in reason, path) == (True, str(program))
