"""Records the requests that initialisation sends to the Hugging Face hub.

What a program reads from the network cannot usually be checked before a restore. The hub is an
exception: we record each repository's revision and commit, and can later ask whether it has moved.

native/trace logs every connection with the thread that opened it. This module logs REQUEST_BEGAN
and REQUEST_ENDED around each request to the hub, and around each request of an exempt library. A
connection that the same thread opens between the two does not count as unknown network use.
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
# The forms of a path on the hub that refers to one revision of a repository.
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
        # A client calls `send` again from within `send` to follow a redirect.
        if not log.folder or getattr(_thread, "is_sending", False):
            return original(self, request, *args, **kwargs)
        endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        url = str(request.url).partition("?")[0]
        revision = _revision_in(url.removeprefix(endpoint)) if url.startswith(endpoint) else None
        if _is_exempt():
            revision = None
        elif not (revision or _is_part_of_download()):
            # Another kind of request to the hub may reuse an open connection, and native/trace
            # would then not see it. So it is logged here.
            if url.startswith(f"{endpoint}/"):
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
    """Return the commit in the hub's answer: "?" if it names none, and "" if the request failed."""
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
    """Whether the caller is a library whose requests exemptions.py does not count as inputs."""
    from ray_ckpt.inputs import exemptions

    return not {*exemptions.names("request")}.isdisjoint(map(callers.module, callers.frames()))


def _is_part_of_download() -> bool:
    """Whether huggingface_hub is fetching a file's content, which comes from another host.

    It has asked the hub about that file first, so the file's commit is already recorded.
    """
    return "huggingface_hub.file_download" in map(callers.module, callers.frames())
