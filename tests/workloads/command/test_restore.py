"""Commands are captured and restored, with real CRIU."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from ray_ckpt.lifecycle.state import State
from ray_ckpt.store.repository import Repository
from tests.support.container import inside
from tests.support.pods import pod_variables
from tests.workloads.command.launches import Launch, compile_server, finish, uvicorn

BESIDE = ["--listen=127.0.0.1:0", "--mode=require"]


def state(launch):
    return httpx.get(f"{launch.url}/state").json()


def miss(*words, **popen):
    status, log = finish(*BESIDE, *words, **popen)
    assert status == 1
    return log


def manifest_text():
    (manifest,) = Repository(os.environ["RAY_CKPT_STORE"], {}).manifests()
    return f"{manifest} {bytes(manifest.state)} {list(State.of(manifest).inputs.files)}"


def check_streams_websockets_and_large_bodies(url):
    with httpx.stream("GET", f"{url}/stream") as response:
        lines = response.iter_lines()
        assert next(lines) == "first"  # the rest does not exist yet
        httpx.get(f"{url}/release")
        assert list(lines) == ["last"]
    body = os.urandom(24 << 20)
    assert httpx.post(f"{url}/mirror", content=body, timeout=60).content == body
    with connect(f"ws{url[4:]}/chat", subprotocols=["chat"]) as chat:
        chat.send("hello")
        chat.send(b"\0\1\2")
        assert [chat.subprotocol, chat.recv(), chat.recv()] == ["chat", "HELLO", b"\2\1\0"]
        with pytest.raises(ConnectionClosed):
            chat.recv()
        assert (chat.close_code, chat.close_reason) == (4321, "enough")


def test_uvicorn_is_restored_side_by_side(port, project):
    requests = [
        {"url": "/echo", "body": "warm"},
        {"url": "/echo", "body": [1], "canary": "digests.0"},
    ]
    Path("requests.jsonl").write_text("\n".join(map(json.dumps, requests)))
    words = ["--port", port, "--ready=/state", "--warmup=requests.jsonl", "--", *uvicorn(port)]
    # A service has few of a shell's variables. The server reads LATE only for a request.
    kept = ("RAY_CKPT_", "PYTHON", "LANG", "LC_", "LD_", "TZ", "HOME", "SSL_", "VLLM_NO", "TESTS_")
    service = {name: value for name, value in os.environ.items() if name.startswith(kept)}
    service |= {"PATH": f"{os.environ['PATH']}:/snap/bin", "LATE": "by-the-service"}
    with (
        Launch(*words) as first,
        Launch(*BESIDE, *words) as one,
        Launch(*BESIDE, *words, env=service) as two,
    ):
        assert [it.origin for it in (first, one, two)] == ["captured", "restored", "restored"]
        assert f"listening on 127.0.0.1:{port}\n" in first.log
        states = list(map(state, (first, one, two)))
        assert len({it["born"] for it in states}) == 1
        assert len({it["random"] for it in states}) == 3
        late = httpx.get(f"{two.url}/state?variable=LATE").json()
        assert late["exported"] == late["for_wsgi"] == "by-the-service"
        assert states[1]["echoes"] == 2 + 2 + 1  # warm-up, canary at capture, canary at restore
        check_streams_websockets_and_large_bodies(one.url)
        with httpx.Client() as idle:
            idle.get(f"{two.url}/state")
            two.process.terminate()
            assert two.process.wait(20) == -signal.SIGTERM
    (project / "data.txt").write_text("two")
    assert "data.txt changed" in miss(*words)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.long)]
)
def test_a_server_behind_a_shell_is_restored_and_drains(port, number):
    Path("settings.sh").write_text("export EXPORTED=by-the-script")
    script = '. ./settings.sh; "$@"; echo "the script went on"; exit 7'
    words = ["--port", port, "--", "sh", "-c", script, "sh", *uvicorn(port)]
    with Launch(*words) as first, Launch(*BESIDE, *words) as copy:
        assert first.origin == "captured"
        assert state(copy)["born"] == state(first)["born"]
        assert state(copy)["random"] != state(first)["random"]
        assert state(copy)["exported"] == "by-the-script"
        with httpx.stream("GET", f"{copy.url}/stream?slow") as response:
            copy.process.send_signal(number)
            assert response.read() == b"first\nlast\n"
        assert copy.process.wait(30) == 7
        assert "the script went on" in copy.log
    Path("settings.sh").write_text("export EXPORTED=something-else")
    assert "settings.sh changed" in miss(*words)


def test_a_compiled_server_is_restored_until_anything_changes(port, server, project):
    program = shutil.copy(server, project)
    words = ["--port", port, "--ignore=TRACE_*", "--", program, "::", port, "--api-key=a$hunter22"]
    env = {**os.environ, "GREETING": "hi", "HF_TOKEN": "hunter22", "TRACE_ID": "1"}
    with Launch(*words, env=env) as first:
        assert first.origin == "captured"
        assert first.line() == first.line("::1") == [born := first.line()[0], "one", "hi"]
        assert "hunter22" not in first.log
    assert "hunter22" not in manifest_text()

    elsewhere = pod_variables("pod-2", 0, ["DB"]) | {"TERM": "vt52", "TRACE_ID": "2"}
    elsewhere |= {"SLURM_JOB_ID": "1002", "SLURMD_NODENAME": "node-2"}
    with Launch("--mode=require", *words, env=env | elsewhere) as copy:
        assert copy.line() == copy.line("::1") == [born, "one", "hi"]
        copy.process.terminate()
        assert copy.process.wait(30) == -signal.SIGTERM
    assert "argument 3 changed" in miss(*words[:-1], "--api-key=other", env=env)
    log = miss(*words, env=env | {"HF_TOKEN": "new", "UNREAD": "1"})
    assert "HF_TOKEN changed, and these differ too: UNREAD." in log
    compile_server(program, "-O0")
    assert f"{program} changed" in miss(*words, env=env)


def test_a_large_static_server_is_restored_until_its_file_changes(port, project):
    program = compile_server(project / "static", "-static", "-w")
    os.truncate(program, 8 << 20)  # as large as a Go server, so that it gets a blob of its own
    words = ["--port", port, "--", program, "127.0.0.1", port, "--key", "hunter22", "/hunter22/x"]
    with Launch(*words) as unseen:
        assert unseen.origin == "cold"
        assert "linked statically" in unseen.log
    words.insert(0, "--ignore=random:static")
    with Launch(*words) as first, Launch(*BESIDE, *words) as copy:
        assert copy.line() == first.line()
    assert "hunter22" not in manifest_text()
    (optional := project / "settings.toml").touch()
    assert "settings.toml is new" in miss(*words)
    optional.unlink()
    (project / "data.txt").write_text("two")
    assert "data.txt changed" in miss(*words)


def test_a_program_in_another_virtual_environment(port, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (packages / "word.py").write_text("WORD = 'installed'")
    (packages / "serving.py").write_text(
        "import os, random, socket, sys, word\n"
        "born = os.urandom(8).hex()\n"
        "listener = socket.create_server(('127.0.0.1', int(sys.argv[1])))\n"
        "while True:\n"
        "    with listener.accept()[0] as client:\n"
        "        client.send(f'{born} {word.WORD} {random.random()}'.encode())\n"
    )
    words = ["--port", port, "--", tmp_path / "env/bin/python", "-m", "serving", port]
    with Launch(*words) as first, Launch(*BESIDE, *words) as copy:
        (*kept, drawn), (*restored, drawn_again) = first.line(), copy.line()
        assert kept == restored
        assert drawn != drawn_again
    Path("word.py").write_text("WORD = 'shadows it'")
    assert "word.py" in miss(*words)
    Path("word.py").unlink()
    (packages / "word.py").write_text("WORD = 'upgraded'")
    assert "word.py changed" in miss(*words)


def test_create_takes_a_snapshot_and_opens_no_port(port, server):
    words = ["--port", port, "--", server, "127.0.0.1", port]
    status, log = finish("--mode=create", *words)
    assert (status, "is in the store" in log, "listening" in log) == (0, True, False)
    with Launch("--mode=require", *words) as copy:
        assert copy.line()[1] == "one"


def test_what_cannot_be_captured_serves_cold(port, server):
    words = ["--port", port, "--", "sh", "-c", 'exec "$@" > out.txt', "sh", server, "0.0.0.0", port]
    with Launch(*words) as launch:
        assert (launch.origin, launch.line()[1]) == ("cold", "one")
        assert "out.txt open for writing" in launch.log
        assert "before_snapshot" not in launch.log


@pytest.mark.long
def test_an_answer_that_varies_is_no_canary(port):
    Path("requests.jsonl").write_text('{"url": "/echo", "body": "x", "canary": true}')
    with Launch("--port", port, "--warmup=requests.jsonl", "--", *uvicorn(port)) as launch:
        assert (launch.origin, state(launch)["data"]) == ("cold", "one")
        assert "line 1" in launch.log


@pytest.mark.parametrize("listen", [None, "127.0.0.1:0", "127.0.0.1:{}", "127.0.0.2:{}"])
def test_without_a_sandbox_it_is_published_too(port, server, listen):
    flags = [f"--listen={listen.format(port)}"] if listen else []
    with Launch("--port", port, "--mode=off", *flags, "--", server, "127.0.0.1", port) as launch:
        assert launch.line((listen or "127.0.0.1").partition(":")[0])[1] == "one"


@pytest.mark.long
@pytest.mark.parametrize("sudo", [True, False])
def test_an_ordinary_user_restores_through_sudo_or_serves_cold(port, server, tmp_path, sudo):
    prefix = inside("--work", tmp_path, "--user", *["--sudo"] * sudo)
    command = ["sh", "-c", '"$@"; exit', "sh", shutil.copy(server, tmp_path), "127.0.0.1", port]
    words = ["--port", port, "--listen=127.0.0.1:0", "--", *command]
    with Launch(*words, prefix=prefix) as first:
        line = first.line()
        assert (first.origin, line[1]) == ("captured" if sudo else "cold", "one")
        if sudo:
            with Launch("--mode=require", *words, prefix=prefix) as copy:
                assert copy.line() == line
