"""Sends a server's requests to the Hugging Face hub from the owner's process.

The server decides what it downloads, and writes its own cache. But only the owner has the user's
token, which therefore stays out of the snapshot. The owner also uses the host's network and
proxies, so downloads work from a private network too. The server's end is `inside/hub_client.py`.
"""

import os
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ray_ckpt.errors import CheckpointError
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.sizes import show_size
from ray_ckpt.workloads.server.progress import Progress

Headers = list[tuple[bytes, bytes]]

SOCKET_NAME = "hub"  # in the sandbox's run folder
_CHUNK_BYTES = 1 << 20
_RETRY_STATUSES = (408, 429)  # like 5xx, these count as a failure, and not as a missing file


class HubRelay:
    def __init__(self, token: str | None, progress: Progress) -> None:
        """Without a `token`, huggingface_hub looks for one in its usual places."""
        self.token = token
        self.progress = progress
        # The reason for each failed request for a model's files. A successful retry removes it.
        self.failures: dict[str, str] = {}

    def listen(self, run_folder: str, exit_fd: int) -> None:
        """Answer the server's processes until `exit_fd` says that they have ended."""
        self.failures.clear()
        self.unlink(run_folder)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"{run_folder}/{SOCKET_NAME}")
        listener.listen(socket.SOMAXCONN)
        arguments = listener, os.dup(exit_fd)
        threading.Thread(target=self._accept, args=arguments, daemon=True).start()

    def unlink(self, run_folder: str) -> None:
        """Refuse new requests, since a snapshot cannot contain a connection to the owner."""
        with suppress(FileNotFoundError):
            os.unlink(f"{run_folder}/{SOCKET_NAME}")

    def _accept(self, listener: socket.socket, exit_fd: int) -> None:
        events = select.poll()
        events.register(listener, select.POLLIN)
        events.register(exit_fd, select.POLLIN)
        with listener, open(exit_fd, "rb"):
            while exit_fd not in dict(events.poll()):
                connection, _ = listener.accept()
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with (
            closing(Channel(connection)) as channel,
            closing(Transfer(self)) as transfer,
            suppress(EOFError, OSError),
        ):
            while True:
                calls.answer_next(channel, transfer)


class Transfer:
    """One request of the server, which calls these methods over a connection of its own.

    A failure reaches the server as a CheckpointError with the name and the message of the HTTP
    client's exception. The exception itself is not sent, because it contains the token.
    """

    def __init__(self, relay: HubRelay) -> None:
        self._relay = relay
        self._cleanup = ExitStack()
        self._subject: str | None = None  # its name in `relay.failures`, if it is for a model
        self._chunks: Iterator[bytes] = iter(())

    def send(
        self, method: str, url: str, headers: Headers, body: bytes, timeout: dict[str, float | None]
    ) -> tuple[int, Headers]:
        """Send the request, and return the status and the headers of the answer.

        A redirect is returned as it is, and the server's own client follows it.
        """
        from huggingface_hub import get_session

        parts = urlsplit(url)
        is_download = method == "GET" and not _is_on_hub(url)  # from a content delivery network
        if is_download or "/resolve" in parts.path or "/api/models/" in parts.path:
            self._subject = f"{method} {parts.path}"
        try:
            session = get_session()
            request = session.build_request(
                method, url, headers=headers, content=body or None, extensions={"timeout": timeout}
            )
            self._authorize(url, request.headers)
            response = session.send(request, stream=True, follow_redirects=False)
        except Exception as error:
            raise self._failed(error) from None
        self._cleanup.callback(response.close)
        self._chunks = response.iter_raw(_CHUNK_BYTES)
        status = response.status_code
        has_failed = status >= 500 or status in _RETRY_STATUSES
        self._record_outcome(f"status {status}" if has_failed else None)
        return status, list(response.headers.raw)

    def read(self) -> bytes:
        """The next part of the response's body, which is empty at its end."""
        try:
            return next(self._chunks, b"")
        except Exception as error:
            raise self._failed(error) from None

    def download_from_xet(
        self, name: str, size: int | None, file: dict[str, str], headers: dict[str, str], fds: Fds
    ) -> None:
        """Download a file from Xet, the hub's storage for large files, into the one in `fds`.

        Xet's library has an HTTP client of its own, so these downloads cannot go through `send`.
        """
        from huggingface_hub import file_download, utils

        self._subject = name
        self._relay.progress.say(f"Downloading {name} ({show_size(size or 0)})")
        try:
            self._authorize(file["refresh_route"], headers)
            utils.disable_progress_bars()  # they would be drawn over the server's own
            file_download.xet_get(
                incomplete_path=Path(f"/proc/self/fd/{fds[0]}"),
                xet_file_data=utils.XetFileData(**file),
                headers=headers,
                expected_size=size,
                displayed_filename=name,
            )
        except Exception as error:
            raise self._failed(error) from None
        self._record_outcome(None)

    def close(self) -> None:
        self._cleanup.close()

    def _authorize(self, url: str, headers: Any) -> None:
        """Add the token to a request for the hub itself, unless the server has given one."""
        from huggingface_hub.utils import get_token_to_send

        if _is_on_hub(url) and "authorization" not in headers:
            token = get_token_to_send(self._relay.token or None)
            if token:
                headers["authorization"] = f"Bearer {token}"

    def _failed(self, error: Exception) -> CheckpointError:
        self._record_outcome(type(error).__name__)
        failure = CheckpointError(f"{type(error).__name__}: {error}")
        failure.cause = type(error).__name__  # the engine raises httpx's exception of this name
        return failure

    def _record_outcome(self, failure: str | None) -> None:
        if self._subject and failure:
            self._relay.failures[self._subject] = failure
        elif self._subject:
            self._relay.failures.pop(self._subject, None)


def _is_on_hub(url: str) -> bool:
    from huggingface_hub import constants

    return _origin(url) == _origin(constants.ENDPOINT)


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
