"""Input past each limit is refused, by a gateway whose memory and CPU time are capped."""

import resource
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.gateway import error_of, small
from tests.support.waiting import eventually

MIB = 1 << 20
CONFIG = {"models": {"a": small("a")}, "max_request_size": "20MiB", "max_buffered_size": "50MiB"}
POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"


@pytest.fixture(scope="module")
def gateway(running_gateway):
    gateway = running_gateway(CONFIG)
    gateway.text("a")
    gateway.status()
    process = psutil.Process(gateway.process.pid)
    memory = process.memory_info().data + 250 * MIB
    seconds = int(sum(process.cpu_times()[:2])) + 10
    process.rlimit(resource.RLIMIT_DATA, (memory, memory))
    process.rlimit(resource.RLIMIT_CPU, (seconds, seconds))
    yield gateway
    assert gateway.text("a") == "a"


def flood(sock, piece, total):
    """Returns the start of the answer. The gateway may hang up before all has been sent."""
    with suppress(ConnectionError):
        for _ in range(total // len(piece)):
            sock.sendall(piece)
    with suppress(ConnectionError):
        return sock.recv(4096)
    return b""


@pytest.mark.parametrize(
    ("head", "piece"),
    [
        (POST + b"X-Long: ", b"a"),
        (POST, b"X-Many: 1\r\n"),
        (b"GET /", b"a"),
    ],
    ids=["one header", "many headers", "a URL"],
)
def test_a_head_of_100_mib(gateway, head, piece):
    with gateway.connect(head) as sock:
        assert flood(sock, piece * (MIB // len(piece)), 100 * MIB).startswith(b"HTTP/1.1 431")


def test_a_trailer_of_100_mib(gateway):
    with gateway.connect(POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\nX-Long: ") as sock:
        assert flood(sock, b"a" * MIB, 100 * MIB) == b""


def test_the_limit_for_headers_is_64_kib(gateway):
    assert gateway.http.get("/health", headers={"X-Long": "a" * 63_000}).is_success
    refused = gateway.http.get("/health", headers={"X-Long": "a" * 66_000})
    assert error_of(refused) == (431, "headers_too_large")


def test_100_bodies_of_20_mib_that_wait(gateway):
    head = POST + b"Content-Length: %d\r\n\r\n" % (20 * MIB)
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(gateway.connect(head + b" " * (20 * MIB - 1)))
        eventually(lambda: gateway.complete("a", prompt="a" * (11 * MIB)).status_code == 429)
        for _ in range(98):
            refusal = stack.enter_context(gateway.connect(head)).recv(4096)
            assert refusal.startswith(b"HTTP/1.1 429")
        assert gateway.text("a") == "a"
    eventually(lambda: gateway.complete("a", other="a" * (15 * MIB)).is_success)


def test_stalled_connections(gateway):
    gateway.reload({**CONFIG, "stall_seconds": 0.3})
    silent = gateway.connect()
    half_a_head = gateway.connect(POST)
    half_a_body = gateway.connect(POST + b"Content-Length: 9\r\n\r\n{")
    with silent, half_a_head, half_a_body:
        assert silent.recv(9) == half_a_head.recv(9) == b""
        assert half_a_body.recv(99).startswith(b"HTTP/1.1 408")

    unread = b'{"model": "a", "stream": true, "max_tokens": 100000, "prompt": "%b"}' % (b"a" * MIB)
    cancelled = gateway.state("a")["cancelled"]
    with gateway.connect(POST + b"Content-Length: %d\r\n\r\n%b" % (len(unread), unread)):
        eventually(lambda: gateway.state("a")["cancelled"] > cancelled)


def test_too_many_connections(gateway):
    gateway.reload({**CONFIG, "max_connections": 10})
    with ExitStack() as stack:
        sockets = [stack.enter_context(gateway.connect()) for _ in range(11)]
        assert b"max_connections" in sockets[-1].recv(4096)
    with gateway.client(None) as client:
        eventually(lambda: client.get("/health").is_success)
