"""A launch that cannot serve says why, promptly."""

import codecs
import json
import signal
import socket
import sys
from pathlib import Path

import pytest

from ray_ckpt.cli.launch import parse_address
from ray_ckpt.errors import ConfigError
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.lifecycle import startup
from ray_ckpt.workloads.command import readiness
from ray_ckpt.workloads.command.executable import find_executable
from ray_ckpt.workloads.command.workload import CommandServer, StartFailed
from ray_ckpt.workloads.server import warmup
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.spec import ServerSpec
from tests.support.waiting import eventually
from tests.workloads.command.launches import Launch, finish


def spec_of(command, **settings):
    return ServerSpec.parse("command", command, FrontEnd.PYTHON, settings)


def start(command, port, mode="auto", **settings):
    spec = spec_of(command, port=port, mode=mode, **settings)
    return startup.start(CommandServer(spec, Progress(), {}), spec.options)


def failure(*args, **kwargs):
    with pytest.raises(StartFailed) as caught:
        start(*args, **kwargs).close()
    return str(caught.value)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(readiness, "IDLE", 0.5)
    monkeypatch.setattr(readiness, "IDLE_IF_MISTAKEN", 0.5)


def test_a_missing_command_is_named_without_its_secrets(port):
    status, log = finish("--port", port, "--", "no-such-server", "--key=hunter22")
    assert (status, log) == (
        2,
        "ray-ckpt: error: Cannot run 'no-such-server': it is not on PATH.\n",
    )
    for name, said in [
        ("./data.txt", "not executable"),
        ("./absent", "no such file"),
        ("server --key hunter22", "sh -c"),
        ("KEY=hunter22", "put `env` before"),
    ]:
        with pytest.raises(ConfigError, match=said) as caught:
            find_executable(name)
        assert "hunter22" not in str(caught.value)


def test_an_early_exit_gives_its_status_and_last_output(port):
    script = 'seq 100; echo "unknown: $*" >&2; exit 9'
    status, log = finish("--port", port, "--", "sh", "-c", script, "sh", "--api-key", "hunter22")
    error = log.partition("error: ")[2]
    assert status == 9
    assert error.startswith("sh exited with status 9 before it was ready. Its last output:\n  8")
    assert "\n  unknown: --api-key ***\n" in error
    said = failure(["sh", "-c", "sleep 60 &"], port)
    assert said.endswith("It printed nothing.\nIf it runs as a daemon, keep it in the foreground.")


def test_much_output_on_one_stream_does_not_push_out_the_other(port):
    said = failure(["sh", "-c", "echo the cause >&2; sleep 0.2; seq 5000; exit 1"], port)
    assert said.endswith("\n  5000\n  the cause")


def test_a_command_that_never_listens(port, impatient):
    said = failure(["sh", "-c", "echo waiting; sleep 600"], port)
    assert f"does not listen on port {port}, or on any other" in said
    assert "Its last output:\n  waiting\nCheck that it starts a TCP server." in said
    assert "not ready after 0.2 s" in failure(["sleep", "600"], port, timeout=0.2)


def test_a_command_that_listens_elsewhere(port, server, impatient):
    # Another program on the host has the port, and must not pass for the command.
    with socket.create_server(("127.0.0.1", port)):
        said = failure([server, "127.0.0.2", 4321], port, mode="off")
    assert f"does not listen on port {port}, but on 4321" in said


def test_a_busy_command_is_waited_for(port, server, impatient):
    script = 'timeout 2.5 sh -c "while :; do :; done"; exec "$@"'
    replica = start(["sh", "-c", script, "sh", server, "127.0.0.1", port], port, mode="off")
    replica.close()
    assert replica.info.timings["init"] > 2


@pytest.mark.long
def test_a_wrong_ready_path_or_request(port):
    files = [sys.executable, "-m", "http.server", "--bind=127.0.0.1", port]
    assert "/health answers 404" in failure(files, port, "off", ready="/health", timeout=1.5)
    Path("requests").write_text('{"url": "/"}\n{"url": "/absent"}')
    assert "answered 404 to the request in requests, line 2" in failure(
        files, port, warmup="requests"
    )
    Path("requests").write_text('{"url": "/", "canary": "choices"}')
    assert 'without the JSON field "choices"' in failure(files, port, "off", warmup="requests")


@pytest.mark.parametrize("own", [True, False])
def test_a_taken_port_is_found_before_the_start(port, own):
    flags = ["--port", port] if own else ["--port=80", f"--listen=127.0.0.1:{port}"]
    with socket.create_server(("127.0.0.1", port)):
        status, log = finish(*flags, "--", "touch", "started")
    assert (status, Path("started").exists()) == (3, False)
    assert f"{port}: Address already in use. Give --listen a free HOST:PORT." in log


def test_the_port_is_reserved_during_a_start_and_a_signal_ends_that(port):
    first = Launch("--port", port, "--", "sleep", "600")
    try:
        eventually(lambda: "Starting sleep" in first.log)
        assert finish("--port", port, "--", "true")[0] == 3
        first.process.terminate()
        assert first.process.wait(30) == -signal.SIGTERM
    finally:
        first.__exit__()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"command": "uvicorn app:app"}, "must be a list"),
        ({"command": ["serve", True]}, "quote JSON, true and false"),
        ({"command": ["a\0"]}, "NUL"),
        ({"port": 0}, "from 1 to 65535"),
        ({"port": "80"}, "from 1 to 65535"),
        ({"ready": "http://localhost/health"}, "like /health"),
        ({"timeout": float("nan")}, "timeout is nan. It takes seconds"),
    ],
)
def test_wrong_settings(given, said):
    with pytest.raises(ConfigError, match=said):
        spec_of(**{"command": ["serve"], "port": 80, **given})


def test_addresses():
    assert parse_address("[::1]:80") == ("::1", 80)
    assert parse_address("localhost:0") == ("localhost", 0)
    for wrong in ("8000", ":8000", "host", "::1:80", "host:65536", "http://host:80"):
        with pytest.raises(ConfigError, match="Give HOST:PORT"):
            parse_address(wrong)


def test_a_file_of_requests_reads_alike_however_it_is_saved():
    values = [{"url": "/a", "body": {"text": "é"}, "canary": "b"}, {"url": "/c", "method": "put"}]
    one, two = (json.dumps(value, ensure_ascii=False) for value in values)
    digests = set()
    for data in (
        f"{one}\n{two}\n".encode(),
        codecs.BOM_UTF8 + f"\r\n{one}\r\n\r\n{two}".encode(),
        f"{one}\r\n{two}".encode("utf-16"),
        json.dumps(values, indent=2).encode(),
    ):
        Path("requests").write_bytes(data)
        first, second = found = warmup.read("requests")
        assert (first.body, first.canary, second.method) == ({"text": "é"}, "b", "PUT")
        digests.add(warmup.describe(found))
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"url": "/a", "canery": true}', "unknown field `canery`"),
        ('{"body": "Hello"}', 'A request has a "url"'),
        ('{"question": "Hello"}', "cannot tell which endpoint"),
        ('{"url": "http://host/a"}', "must be a path"),
        ('{"url": "/a", "headers": {"A": "b\\nC: d"}}', "one line of ASCII"),
        ("GET /a", "not JSON"),
    ],
)
def test_a_wrong_request_is_named_by_its_line(line, said):
    Path("requests").write_text(f'{{"url": "/"}}\n\n{line}\n')
    with pytest.raises(ConfigError, match=f"line 3: .*{said}"):
        warmup.read("requests")
