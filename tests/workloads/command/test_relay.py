"""A published port behaves as the server's own would."""

import os
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from ray_ckpt.workloads.command.relay import Relay
from ray_ckpt.workloads.server import listen
from tests.support.waiting import eventually
from tests.workloads.command.launches import Launch


@pytest.fixture
def relayed():
    """`pair()` gives both ends of a connection through a relay; `end()` ends the command."""
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512))
        port = server.getsockname()[1]
        upstream = SimpleNamespace(
            host="127.0.0.1", port=port, new_socket=lambda _: socket.socket()
        )
        public = listen.bind("127.0.0.1", 0)
        address, (exit_fd, running) = (
            public[0].getsockname(),
            map(stack.enter_context, socket.socketpair()),
        )
        relay = Relay(public, upstream, SimpleNamespace(exit_fd=exit_fd.fileno()))

        def pair():
            ends = socket.create_connection(address), server.accept()[0]
            for sock in ends:
                stack.enter_context(sock).settimeout(30)
            return ends

        yield SimpleNamespace(pair=pair, end=running.close, address=address, server=server)
    relay.drain(30)


def read_all(sock):
    with sock.makefile("rb") as file:
        return file.read()


def send_all(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


def test_both_directions_at_once_and_half_closed(relayed):
    client, server = relayed.pair()
    up, down = os.urandom(20 << 20), os.urandom(30 << 20)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(send_all, client, up)
        pool.submit(send_all, server, down)
        assert read_all(server) == up
        assert read_all(client) == down


def test_a_client_that_does_not_read_holds_up_only_its_own_server(relayed):
    _, blocked = relayed.pair()
    blocked.settimeout(0.3)
    with pytest.raises(TimeoutError):
        blocked.sendall(bytes(256 << 20))
    client, server = relayed.pair()
    send_all(server, b"served")
    assert read_all(client) == b"served"


@pytest.mark.parametrize("side", [0, 1])
def test_a_reset_arrives_as_a_reset(relayed, side):
    ends = relayed.pair()
    ends[side].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    ends[side].close()
    with pytest.raises(ConnectionResetError):
        ends[1 - side].recv(1)


def test_an_early_answer_to_an_upload_arrives(relayed):
    client, server = relayed.pair()
    client.settimeout(0.2)
    with pytest.raises(TimeoutError):
        client.sendall(bytes(256 << 20))
    server.sendall(b"too large")
    server.close()
    client.settimeout(30)
    assert client.recv(100) == b"too large"


def test_a_server_that_has_stopped_listening_refuses(relayed):
    relayed.server.close()
    with pytest.raises(ConnectionResetError), socket.create_connection(relayed.address, 30) as sock:
        sock.recv(1)


def test_after_the_command_ends_the_port_closes_and_its_last_bytes_arrive(relayed):
    client, server = relayed.pair()
    server.setblocking(False)
    sent = server.send(data := os.urandom(8 << 20))
    server.close()
    relayed.end()

    def refused():
        with socket.socket() as sock:
            return sock.connect_ex(relayed.address)

    eventually(refused, 30)
    assert read_all(client) == data[:sent]


def test_many_connections_leave_nothing_open(relayed):
    before = psutil.Process().num_fds()
    pairs = [relayed.pair() for _ in range(200)]
    for number, (client, server) in enumerate(pairs):
        send_all(client, b"%d" % number)
        assert read_all(server) == b"%d" % number
        server.close()
        client.close()
    eventually(lambda: psutil.Process().num_fds() <= before, 30)


def test_a_client_from_another_host_does_not_pass_for_a_local_one(port):
    if os.geteuid() or socket.if_nameindex() != [(1, "lo")]:
        pytest.skip("adds an address, so it needs a network of its own")
    code = (
        f"import socket; listener = socket.create_server(('0.0.0.0', {port}))\n"
        "while True:\n"
        "    client, (host, _) = listener.accept(); client.send(host.encode()); client.close()"
    )
    subprocess.run(["ip", "address", "add", "192.0.2.7/32", "dev", "lo"], check=True)
    try:
        with Launch("--port", port, "--", sys.executable, "-c", code) as launch:
            assert launch.line() == ["127.0.0.1"]
            assert launch.line("192.0.2.7") == ["169.254.3.1"]
    finally:
        subprocess.run(["ip", "address", "del", "192.0.2.7/32", "dev", "lo"], check=True)
