"""Says whether a path is exempt from being an input, by exemptions.py or the user's `ignore`."""

import fnmatch
import os
import re
from collections.abc import Iterable

from ray_ckpt import settings
from ray_ckpt.inputs import exemptions
from ray_ckpt.inputs.exemptions import CACHE, HOST, OURS
from ray_ckpt.inputs.homes import homes
from ray_ckpt.inputs.recorded import IGNORED
from ray_ckpt.snapshot.launch import ROOTS_DIR, RUN_DIR, Launch

LOG = "a log or a lock"
MONITORING = "lets an operator's tools watch or control a running server"

# These patterns are compiled on first use, because most checks need none of them.
_PRIVATE_SHM = rf"({RUN_DIR}|/dev/shm/\.?tmp)(/|$)"
# Caches with no fixed location: bytecode, and the bookkeeping files of the hub's client.
_CACHE_ANYWHERE = (
    r"/__pycache__($|/[^/]+\.(pyc|nb[ic])(\.[\w.]+)?$)|/\.cache/huggingface/(download|trees|\.gitignore)(/|$)"
    r"|/\.locks/(models|datasets|spaces)--|/CACHEDIR\.TAG$"
    r"|/blobs/(\.huggingface-shared-blobs|[0-9a-f]{2}/\.?[0-9a-f]{64}\.)"
    r"|/(models|datasets|spaces)--[^/]+/((trees|\.no_exist)(/|$)|snapshots$)"
)
# The counters of each running JVM, and Gunicorn's control socket with its usual folder.
_FOR_OPERATORS = r"^/tmp/hsperfdata_[^/]+(/\d+)?$|/\.gunicorn$|/gunicorn\.ctl$"
_MODEL_FILE = (
    r"\.(safetensors|bin|pth?|gguf|onnx|ckpt|np[yz]|model|ya?ml)$|/models--[^/]*/(refs|snapshots)/"
    r"|/(\w+_)?(config|tokenizer|vocab)\.json$"
)
# The entries that ray-ckpt makes in a store or a node cache. A user's files there still count.
_OURS = r"$|([0-9a-f]{32}|_limbo|_logs|snapshots|lock)/"
# These are ours only in the node cache. In a store's folder, the same names are the user's.
_OURS_IN_CACHE = rf"{_OURS}|(notes|digests|(GPU|MIG)-[\w-]+\.lock)/"
_LOG = r"\.(log(\.\d+)?|lock|incomplete)$|/nohup\.out$"


class Exclusions:
    """Paths must be absolute, normalised, and as the sandbox sees them."""

    def __init__(self, launch: Launch) -> None:
        env = launch.env
        known = homes(launch)
        # A cache variable is disregarded if its folder contains one of these, because exempting
        # that much would hide real inputs.
        self._broad_folders = [*known.values(), *map(launch.inside, launch.sys_path), "/tmp"]
        chosen = (env[name] for name in exemptions.CACHE_VARIABLES.split() if env.get(name))
        self._chosen_caches = self._prefixes(_absolute(it, known) for it in chosen)
        self._caches = _any_of(_usual_caches(launch, known))
        self._host = _any_of(exemptions.names("path", HOST))
        node_cache = os.path.realpath(settings.cache_dir())
        self._ours = {  # by each of ray-ckpt's folders, the pattern for its own entries
            f"{it}/": _OURS_IN_CACHE if os.path.realpath(path) == node_cache else _OURS
            for path in launch.own_folders
            for it in (path, os.path.realpath(path))
        }
        temporary = {"/tmp", env.get("RAY_TMPDIR") or launch.temporary}
        self._ray = tuple(f"{os.path.normpath(folder)}/ray/" for folder in temporary)
        self._ignored = [it for pattern in launch.ignore for it in _patterns(pattern, known)]

    def why(self, path: str, *, written: bool = False, code: bool = False) -> str | None:
        """The reason that a path is exempt, or None if it is an input.

        A file that is named like a log is exempt only if the engine has `written` to it. The user's
        `ignore` never applies to `code`.
        """
        if why := self._why_by_location(path):
            return why
        if written and re.search(_LOG, path):
            return LOG
        is_ignored = any(fnmatch.fnmatchcase(path, pattern) for pattern in self._ignored)
        return IGNORED if is_ignored and not code else None

    def is_exempt_location(self, path: str) -> bool:
        """Whether the path is exempt by its location: a cache, a host file or one of ray-ckpt's."""
        return self._why_by_location(path) is not None

    def _why_by_location(self, path: str) -> str | None:
        is_in_root = path.startswith(f"{ROOTS_DIR}/") and not path.startswith(f"{ROOTS_DIR}/.")
        if not is_in_root:
            if re.match(_PRIVATE_SHM if path.startswith("/dev/shm/") else self._host, path):
                return HOST
            if self._is_ours(f"{path}/"):
                return OURS
            if f"{path}/".startswith(self._ray) and "/runtime_resources/" not in path:
                return HOST
        if re.search(_FOR_OPERATORS, path):
            return MONITORING
        if f"{path}/".startswith(self._chosen_caches):  # the folder may contain models too
            return None if re.search(_MODEL_FILE, path) else CACHE
        is_cache = re.match(self._caches, path) or re.search(_CACHE_ANYWHERE, path)
        return CACHE if is_cache or _is_folder_of_shared_blobs(path) else None

    def _is_ours(self, path: str) -> bool:
        above = (folder for folder in self._ours if path.startswith(folder))
        return any(re.match(self._ours[folder], path.removeprefix(folder)) for folder in above)

    def _prefixes(self, folders: Iterable[str]) -> tuple[str, ...]:
        both = {it for path in folders for it in (os.path.normpath(path), os.path.realpath(path))}
        prefixes = (f"{folder.rstrip('/')}/" for folder in both)
        return tuple(
            it for it in prefixes if not any(f"{w}/".startswith(it) for w in self._broad_folders)
        )


def _is_folder_of_shared_blobs(path: str) -> bool:
    """Whether it is a folder of blobs that the hub's client lists while it downloads.

    The listing is exempt, but the files in the folder still count.
    """
    folder = "/blobs" in path and re.fullmatch(r"(.*/blobs)(/[0-9a-f]{2})?", path)
    return bool(folder and os.path.exists(f"{folder[1]}/.huggingface-shared-blobs"))


def _usual_caches(launch: Launch, known: dict[str, str]) -> set[str]:
    """The cache folders of exemptions.py, with placeholders such as {home} filled in.

    Each placeholder can have several values, because some libraries ignore XDG_CACHE_HOME, or have
    a variable of their own that replaces HOME.
    """
    bases = (launch.env.get(name) for name in exemptions.HOME_VARIABLES.split())
    home = [known["home"], *(_absolute(base, known) for base in bases if base)]
    folders = {
        "{home}": home,
        "{cache}": [known["cache"], *(f"{folder}/.cache" for folder in home)],
        "{temporary}": [known["temporary"]],
        "{hugging_face}": [known["hugging face"]],
        "{hub}": [known["hub"]],
    }
    caches: set[str] = set()
    for entry in exemptions.names("path", CACHE):
        base, _, rest = entry.partition("/")
        caches.update(f"{folder.rstrip('/')}/{rest}" for folder in folders[base])
    return {*caches, *map(os.path.realpath, caches)}


def _absolute(folder: str, known: dict[str, str]) -> str:
    """The folder that a variable names. Libraries expand a leading "~" themselves."""
    if f"{folder}/".startswith("~/"):
        folder = known["home"] + folder[1:]
    return os.path.normpath(os.path.join(known["cwd"], folder))


def _any_of(places: Iterable[str]) -> str:
    """A regular expression for these paths and all that lies below them."""
    patterns = (re.escape(place).replace(r"\*", "[^/]*") for place in sorted(places))
    return f"({'|'.join(patterns)})(/|$)"


def _patterns(pattern: str, known: dict[str, str]) -> list[str]:
    """Turn an entry of `ignore` into absolute patterns: for the path, and for all below it."""
    if pattern.startswith("~/"):
        pattern = os.path.join(_escape_wildcards(known["home"]), pattern[2:])
    elif not pattern.startswith("*"):
        pattern = os.path.join(_escape_wildcards(known["cwd"]), pattern)
    return [os.path.normpath(pattern), f"{os.path.normpath(pattern)}/*"]


def _escape_wildcards(path: str) -> str:
    return re.sub(r"([*?[])", r"[\1]", path)
