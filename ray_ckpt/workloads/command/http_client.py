"""Sends our own HTTP requests to a command.

Those are readiness probes, warm-up requests, and canaries, whose answers check a restore.
"""

from contextlib import closing

from ray_ckpt.workloads.command.upstream import Upstream


class NotHttp(OSError):
    """The answer is in another protocol."""


def send(
    upstream: Upstream,
    timeout: float,
    method: str,
    path: str,
    headers: dict[str, str],
    body: bytes | None,
) -> tuple[int, bytes]:
    """Return the status and the body of the answer. Raises OSError if there is none."""
    import http.client

    # A capture waits for the server to close its end, which Hypercorn otherwise delays by seconds.
    if "connection" not in map(str.lower, headers):
        headers = {**headers, "Connection": "close"}
    with closing(http.client.HTTPConnection(upstream.host, upstream.port)) as connection:
        connection.sock = upstream.connect(timeout)
        try:
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                return response.status, response.read()
        except http.client.RemoteDisconnected:
            raise
        except http.client.BadStatusLine:
            raise NotHttp("the answer is not HTTP") from None
        except http.client.HTTPException as error:
            raise OSError(f"the answer broke off ({type(error).__name__})") from None
