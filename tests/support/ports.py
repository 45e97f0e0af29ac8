"""Ports for servers that take seconds to start."""

import itertools
import random
import socket

# Above Ray's workers and below the kernel's own choices, so nothing takes one meanwhile.
_PORTS = itertools.cycle(random.SystemRandom().sample(range(20000, 32768), 12768))


def free_port() -> int:
    while True:
        with socket.socket() as sock:
            try:
                sock.bind(("127.0.0.1", port := next(_PORTS)))
            except OSError:
                continue
        return port
