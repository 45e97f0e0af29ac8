"""Tells requests to the Hugging Face hub, whose revisions we can follow, from other network use.

native/trace logs every connection with its thread. A connection is accounted for if that thread
opened it between REQUEST_BEGAN and REQUEST_ENDED.
"""

from __future__ import annotations

import os
import threading

from ray_ckpt.inputs.inside import after_import, callers, log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The HTTP libraries that releases of huggingface_hub use, and the class that sends their requests.
_CLIENTS = {"httpx": "Client", "httpx2": "Client", "requests": "Session"}
_REPOSITORY = r"(?P<name>[^/]+(?:/[^/]+)??)"
_PATHS = (
    rf"/api/resolve-cache/(?P<kind>models|datasets|spaces)/{_REPOSITORY}/(?P<revision>\w{{40}})/.*",
    rf"/api/(?P<kind>models|datasets|spaces)/{_REPOSITORY}"
    r"(?:/(?:revision|tree|paths-info|commits|xet-read-token)/(?P<revision>[^/]+)(?:/.*)?)?",
    rf"(?:/(?P<kind>datasets|spaces))?/{_REPOSITORY}/(?:resolve|raw)/(?P<revision>[^/]+)/.*",
)
_thread = threading.local()


def watch() -> None:
    for library in _CLIENTS:
        after_import.call_while_recording(library, _watch_library)


def _watch_library(library: Any) -> None:
    client: Any = getattr(library, _CLIENTS[library.__name__], None)
    if not hasattr(client, "send"):  # another module that has the library's name
        return
    original = client.send

    def send(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not log.folder or getattr(_thread, "is_sending", False):  # as it is for a redirect
            return original(self, request, *args, **kwargs)
        endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        url = str(request.url).partition("?")[0]
        revision = _revision_in(url.removeprefix(endpoint)) if url.startswith(endpoint) else None
        if _is_exempt():
            revision = None
        elif not (revision or _is_part_of_download()):
            if url.startswith(f"{endpoint}/"):  # it may reuse a connection that is accounted for
                log.write(log.FETCHED, url.rpartition("@")[2])
            return original(self, request, *args, **kwargs)
        response = None
        _thread.is_sending = True
        log.write(log.REQUEST_BEGAN, str(threading.get_native_id()), once=False)
        try:
            response = original(self, request, *args, **kwargs)
            return response
        finally:
            _thread.is_sending = False
            log.write(log.REQUEST_ENDED, str(threading.get_native_id()), once=False)
            if revision:
                commit = _commit_in(response, is_streamed=bool(kwargs.get("stream")))
                log.write(log.REVISION, "\n".join([endpoint, *revision, commit]))

    log.replace(client, "send", send)


def _revision_in(path: str) -> tuple[str, str, str] | None:
    """The kind of repository, its name and the revision that a path on the hub refers to."""
    import re
    from urllib.parse import unquote

    for pattern in _PATHS:
        if found := re.fullmatch(pattern, path):
            return found["kind"] or "models", found["name"], unquote(found["revision"] or "main")
    return None


def _commit_in(response: Any, is_streamed: bool) -> str:
    """The commit that the hub answered with. "?" if it did not say, and empty for no answer."""
    if response is None or response.status_code >= 500 or response.status_code in (401, 403, 429):
        return ""
    for answer in (*response.history, response):
        if commit := answer.headers.get("X-Repo-Commit"):
            return str(commit)
    try:
        return "?" if is_streamed else str(response.json()["sha"])
    except (ValueError, LookupError, TypeError):
        return "?"


def _is_exempt() -> bool:
    from ray_ckpt.inputs import exemptions

    return not {*exemptions.names("request")}.isdisjoint(map(callers.module, callers.frames()))


def _is_part_of_download() -> bool:
    """The hub's client fetches a file's bytes from another host, once it has asked the hub."""
    return "huggingface_hub.file_download" in map(callers.module, callers.frames())
