"""Finds the commit that a revision of a Hugging Face repository names now."""

import os

import msgspec

TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_TIMEOUT = 3


def offline(env: dict[str, str]) -> bool:
    value = env.get("HF_HUB_OFFLINE") or env.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")


def commit_in_cache(name: str, revision: str, env: dict[str, str]) -> str | None:
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{_home(env)}/hub"
    return _text(f"{cache}/models--{name.replace('/', '--')}/refs/{revision}")


def commit_on_hub(name: str, revision: str, env: dict[str, str]) -> str | None:
    """One request, without huggingface_hub, whose import takes longer than the request does."""
    import http.client
    import urllib.parse
    import urllib.request

    endpoint = env.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    url = f"{endpoint}/api/models/{name}/revision/{urllib.parse.quote(revision, safe='')}"
    token = next(filter(None, map(env.get, TOKEN_VARIABLES)), None)
    token = token or _text(env.get("HF_TOKEN_PATH") or f"{_home(env)}/token")
    try:
        request = urllib.request.Request(url)
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
            return str(msgspec.json.decode(response.read())["sha"])
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
        return None


def _home(env: dict[str, str]) -> str:
    return env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"


def _text(path: str) -> str | None:
    try:
        with open(os.path.expanduser(path)) as file:
            return file.read().strip()
    except (OSError, ValueError):
        return None
