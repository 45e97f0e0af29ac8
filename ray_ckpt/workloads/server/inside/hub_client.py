"""Makes huggingface_hub send its requests through the owner, as `hub_relay.py` explains.

Each Python process of a server runs `install` as it starts. This file has every use of
huggingface_hub's internals in those processes, and was written against its versions 1.33 and 2.8.
"""

from __future__ import annotations

import os
import socket
from functools import partial
from typing import TYPE_CHECKING, Any

from ray_ckpt.errors import CheckpointError
from ray_ckpt.inputs.inside import after_import
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.channel import Channel

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from pathlib import Path

    from ray_ckpt.rpc.peer import Args, T
    from ray_ckpt.workloads.server.hub_relay import Transfer
else:
    Transfer = calls.Unimported("ray_ckpt.workloads.server.hub_relay").Transfer

_SOCKET = f"{os.environ.get('RAY_CKPT_RUN_DIR')}/hub"
_missing: list[str] = []  # the error for each private name that this huggingface_hub lacks


def install() -> None:
    """Patch huggingface_hub when it is imported. Most of a server's processes never import it."""
    after_import.call("huggingface_hub.utils", partial(_patch, _replace_http_client))
    after_import.call("huggingface_hub.file_download", partial(_patch, _replace_xet_download))


def obstacle() -> str | None:
    """Return the reason why huggingface_hub could not be patched, or None if it could."""
    if not _missing:
        return None
    return f"its huggingface_hub, which must be 1.0 or later, is not as expected ({_missing[0]})"


def _patch(replace: Callable[[Any], None], module: Any) -> None:
    try:
        replace(module)
    except AttributeError as error:
        _missing.append(str(error))


def _connect() -> Channel:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(_SOCKET)
    except OSError:
        sock.close()
        raise
    return Channel(sock)


def _call(channel: Channel, method: Callable[[Transfer, *Args], T], *args: *Args) -> T:
    """Call a method of this connection's Transfer in the owner. Any failure is an OSError."""
    try:
        return calls.call(channel, method, *args, callee="the server's owner")
    except CheckpointError as error:
        raise OSError(str(error)) from error


def _replace_http_client(utils: Any) -> None:
    """Give huggingface_hub an httpx client that passes each request to the owner."""
    internals = utils._http
    httpx = getattr(internals, "httpx2", None) or internals.httpx
    hooks = {"request": [internals.hf_request_event_hook]}

    def translated(error: OSError) -> Any:
        """Return the exception that httpx raised in the owner.

        huggingface_hub goes by its class to decide whether to retry, or to use its cache instead.
        """
        kind = getattr(httpx, getattr(error.__cause__, "cause", ""), None)
        if isinstance(kind, type) and issubclass(kind, httpx.TransportError):
            return kind(str(error))
        return httpx.ConnectError(str(error))

    class Body(httpx.SyncByteStream):  # type: ignore[misc, name-defined]
        def __init__(self, channel: Channel) -> None:
            self._channel = channel

        def __iter__(self) -> Iterator[bytes]:
            try:
                while chunk := _call(self._channel, Transfer.read):
                    yield chunk
            except OSError as error:
                raise translated(error) from None

        def close(self) -> None:
            self._channel.close()

    class Transport(httpx.BaseTransport):  # type: ignore[misc, name-defined]
        def handle_request(self, request: Any) -> Any:
            channel = None
            try:
                channel = _connect()
                status, headers = _call(
                    channel,
                    Transfer.send,
                    request.method,
                    str(request.url),
                    list(request.headers.raw),
                    request.read(),
                    request.extensions.get("timeout", {}),
                )
            except OSError as error:
                if channel:
                    channel.close()
                raise translated(error) from None
            return httpx.Response(status, headers=headers, stream=Body(channel))

    def new_client() -> Any:
        return httpx.Client(
            transport=Transport(), event_hooks=hooks, follow_redirects=True, timeout=None
        )

    utils.set_client_factory(new_client)


def _replace_xet_download(file_download: Any) -> None:
    """Have the owner fetch the files that the hub keeps in Xet, its storage for large files."""

    def xet_get(
        *,
        incomplete_path: Path,
        xet_file_data: Any,
        headers: dict[str, str],
        expected_size: int | None = None,
        displayed_filename: str | None = None,
        **progress_settings: Any,
    ) -> None:
        name = displayed_filename or incomplete_path.name
        channel = _connect()
        with channel.socket, open(incomplete_path, "ab") as file:
            fds = calls.Fds([file.fileno()])
            arguments = name, expected_size, dict(vars(xet_file_data)), headers, fds
            _call(channel, Transfer.download_from_xet, *arguments)

    if not hasattr(file_download, "xet_get"):
        raise AttributeError("it has no xet_get")
    file_download.xet_get = xet_get
