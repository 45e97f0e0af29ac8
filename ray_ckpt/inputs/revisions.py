"""Records which commit each Hugging Face branch or tag named, and checks whether it has moved."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

import msgspec
from msgspec.structs import replace

from ray_ckpt import threads
from ray_ckpt.inputs.change import Change
from ray_ckpt.inputs.errors import InputsChanged
from ray_ckpt.inputs.recorded import Revision
from ray_ckpt.snapshot.launch import Launch

TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_TIMEOUT = 3
_COMMIT = r"[0-9a-f]{40}"
_REF = r".*/(models|datasets|spaces)--([^/]+)/refs/(.+)"


class Lookups:
    """Asks the hub about a snapshot's revisions, in the background."""

    def __init__(self, revisions: Collection[Revision], launch: Launch) -> None:
        env = launch.env | launch.hub_credentials
        self._found: dict[Revision, str | None] = {}
        self._threads = threads.Group("ray-ckpt-hub")
        for revision in revisions:
            self._threads.spawn(self._look_up, revision, env)

    def _look_up(self, it: Revision, env: dict[str, str]) -> None:
        on_hub = None if offline(env) else _ask(it, env)
        self._found[it] = on_hub or commit_in_cache(it.name, it.revision, env, it.kind)

    def changes(self) -> Iterator[Change]:
        """A revision that neither the hub nor its cache knows is no change, as nothing is newer."""
        self._threads.join()
        for it, commit in sorted(self._found.items()):
            if commit and commit != it.commit:
                then = f"was {it.commit[:12]}" if it.commit else "was not available"
                yield Change(f"{it.name}@{it.revision} on the hub is {commit[:12]} now, and {then}")


def record(
    requests: Collection[str], files_read: Collection[str], launch: Launch
) -> tuple[list[Revision], list[str]]:
    """Return the revisions to check at each start, and descriptions of those that we cannot check.

    `requests` are the REVISION events that inside/http_requests.py logged.
    """
    answers: dict[Revision, set[str]] = defaultdict(set)
    for request in requests:
        endpoint, kind, name, revision, commit = request.split("\n")
        endpoint = "" if endpoint == _endpoint(launch.env) else endpoint
        answers[Revision(kind, name, revision, endpoint=endpoint)].add(commit)
    # An offline engine reads revisions from the cache. Record them too, because the same program
    # asks the hub when it is started online.
    for path in files_read if offline(launch.env) else ():
        if ref := re.fullmatch(_REF, path):
            cached = Revision(ref[1], ref[2].replace("--", "/"), ref[3])
            answers[cached].add(_read_text(launch.outside(path)) or "")
    followed = []
    unfollowed = []
    for it, commits in sorted(answers.items()):
        if re.fullmatch(_COMMIT, it.revision) or (it.name, it.revision) in launch.revisions_in_key:
            continue
        commits.discard("")
        if not commits:  # the hub did not answer, so the engine made do with the cache
            commits = {commit_in_cache(it.name, it.revision, launch.env, it.kind) or ""}
        elif not offline(launch.env):
            now = _ask(it, launch.env | launch.hub_credentials)
            commits.discard("?")  # the hub answered the engine without naming a commit
            if commits and not now:
                unfollowed.append(f"{it.name} on the hub, which HF_TOKEN does not give access to")
            commits = {*commits, now} if now else (commits or {""})
        if len(commits) > 1:
            raise InputsChanged(
                f"{it.name} changed on the hub while the engine was starting. "
                "A later start captures again."
            )
        followed.append(replace(it, commit=commits.pop()))
    return followed, unfollowed


def offline(env: dict[str, str]) -> bool:
    value = env.get("HF_HUB_OFFLINE") or env.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")


def commit_in_cache(
    name: str, revision: str, env: dict[str, str], kind: str = "models"
) -> str | None:
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{_home(env)}/hub"
    return _read_text(f"{cache}/{kind}--{name.replace('/', '--')}/refs/{revision}")


def commit_on_hub(name: str, revision: str, env: dict[str, str]) -> str | None:
    return _ask(Revision("models", name, revision), env)


def _ask(it: Revision, env: dict[str, str]) -> str | None:
    """Ask the hub for a revision's commit.

    Importing huggingface_hub would take longer than this.
    """
    import http.client
    import urllib.parse
    import urllib.request

    revision = urllib.parse.quote(it.revision, safe="")
    url = f"{it.endpoint or _endpoint(env)}/api/{it.kind}/{it.name}/revision/{revision}"
    token = next(filter(None, map(env.get, TOKEN_VARIABLES)), None)
    token = token or _read_text(env.get("HF_TOKEN_PATH") or f"{_home(env)}/token")
    try:
        request = urllib.request.Request(url)
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
            return str(msgspec.json.decode(response.read())["sha"])
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
        return None


def _endpoint(env: dict[str, str]) -> str:
    return env.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def _home(env: dict[str, str]) -> str:
    return env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"


def _read_text(path: str) -> str | None:
    try:
        with open(os.path.expanduser(path)) as file:
            return file.read().strip()
    except (OSError, ValueError):
        return None
