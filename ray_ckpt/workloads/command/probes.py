"""Answers health checks and metrics scrapes in place of a command that sleeps.

The command itself must not see them, because any request may make it use the GPU.
"""

import re
import socket
from contextlib import suppress

_MOST_BYTES = 16 << 10
# The path of `--ready` is not among these, since it may be one whose content clients need.
_PROBE = re.compile(
    rb"(?P<method>GET|HEAD) /(?P<name>health|healthz|livez|readyz|metrics)/?(\?\S*)? HTTP/1\.[01]"
    rb"(\r\n[^\r\n]+)*\r\n\r\n"
)
_BODY = b'{"status": "suspended"}\n'
_HEADERS = b"Content-Type: application/json\r\nContent-Length: %d\r\nConnection: close" % len(_BODY)


def answer_if_probe(client: socket.socket) -> bool:
    """Returns whether the connection is finished. If not, its bytes are left for the command."""
    try:
        data = client.recv(_MOST_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return True
    if not (probe := _PROBE.fullmatch(data)):
        return data == b""
    status = b"503 Service Unavailable" if probe["name"] == b"metrics" else b"200 OK"
    body = _BODY if probe["method"] == b"GET" else b""
    with suppress(OSError):
        client.recv(len(data))  # closing a socket with unread bytes would reset the connection
        client.send(b"HTTP/1.1 %b\r\n%b\r\n\r\n%b" % (status, _HEADERS, body))
    return True
