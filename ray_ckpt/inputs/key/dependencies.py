"""Digests of the paths and URLs that the user named in `depends_on`, for the lookup key."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ray_ckpt import settings, threads
from ray_ckpt.errors import ConfigError, StoreError
from ray_ckpt.inputs.digests import Digests
from ray_ckpt.inputs.kubelet import is_internal

# Fields of fsspec's listings that change with the content, the most reliable first.
_REVISIONS = ("blob_id", "etag", "md5hash", "crc32c", "content-md5", "digest", "sha", "generation")
_TIMES = ("lastmodified", "last-modified", "last_modified", "updated", "mtime", "created")
_TIMEOUT_SECONDS = 30.0


def fingerprint(
    depends_on: Iterable[str], storage_options: Mapping[str, Any], store: str | None = None
) -> dict[str, str]:
    """Return a digest for each path or URL. URLs with the store's scheme get `storage_options`.

    Raises StoreError if one cannot be read, since no snapshot may be used then.
    """
    parts: dict[str, str] = {}
    local_store = [store] if store and _scheme(store) == "file" else []
    ours = tuple(os.path.realpath(_path(it)) for it in [*local_store, settings.cache_dir()])
    for location in depends_on:
        scheme = _scheme(location)
        if scheme == "file":
            state = _local(_path(location), ours)
        else:
            # The options are for the store's kind of URL or, with no store, for any kind of bucket.
            shared = _scheme(store) == scheme if store else scheme not in ("hf", "http", "https")
            state = _remote(location, storage_options if shared else {})
        name = f"depends_on {_shown(location)}"
        text = ascii((parts.get(name), state))
        parts[name] = hashlib.sha256(text.encode()).hexdigest()[:32]
    return parts


def _path(location: str) -> str:
    return os.path.expanduser(re.sub(r"^(file|local)://", "", location))


def _scheme(location: str) -> str:
    scheme, found, _ = location.partition("://")
    return scheme if found and scheme != "local" else "file"


def _shown(location: str) -> str:
    """Return the location for messages and manifests, without a password or a signed query."""
    if _scheme(location) == "file":
        return os.fsencode(location).decode(errors="replace")
    if _scheme(location) == "hf":
        return location
    return re.sub(r"://[^/]*@", "://", location).partition("?")[0]


def _local(top: str, ours: tuple[str, ...]) -> object:
    if not os.path.exists(top):
        raise StoreError(f"depends_on names {top}, which does not exist.", fix="Correct the path.")
    try:
        paths = (
            _files_under(top, tuple(it for it in ours if it != os.path.realpath(top)))
            if os.path.isdir(top)
            else [top]
        )
        with Digests() as digests:
            found = digests.of([os.fsencode(path) for path in paths])
    except OSError as error:
        raise StoreError(f"Cannot read {top}, which depends_on names: {error}.") from error
    if None in found:
        path = paths[found.index(None)]
        raise StoreError(f"Cannot read {path}, which depends_on names, or it is being written.")
    return [(path.removeprefix(top), digest) for path, digest in zip(paths, found, strict=True)]


def _files_under(folder: str, above: tuple[str, ...]) -> list[str]:
    real = os.path.realpath(folder)
    if real in above:  # a loop of links, or a store inside the folder
        return []
    paths = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.is_dir():
            paths.append(entry.path)
        elif entry.name not in ("__pycache__", ".git") and not is_internal(os.fsencode(entry.name)):
            paths += _files_under(entry.path, (*above, real))
    return paths


def _remote(url: str, options: Mapping[str, Any]) -> object:
    import fsspec

    try:
        fsspec.get_filesystem_class(_scheme(url).rpartition("::")[2])
    except (ImportError, ValueError) as error:
        raise ConfigError(f"depends_on names {_shown(url)}: {error}") from error
    try:
        # fsspec has no common timeout option, and a silent server must not block the start.
        return threads.within(_TIMEOUT_SECONDS, lambda: _revisions(url, options))
    except StoreError:
        raise
    except Exception as error:
        # Show only the error's type, because its message may quote a signed URL.
        raise StoreError(
            f"Cannot learn the state of {_shown(url)}, which depends_on names "
            f"({type(error).__name__}).",
            fix="Check the URL and the credentials for it.",
        ) from None


def _revisions(url: str, options: Mapping[str, Any]) -> list[tuple[str, object, str]]:
    import fsspec

    # A new instance has no listings cached.
    system, path = fsspec.url_to_fs(url, **{**options, "skip_instance_cache": True})
    top = system.info(path)
    files = system.find(path, detail=True) if top["type"] == "directory" else {path: top}
    found = []
    for name, info in sorted(files.items()):
        fields = {key.lower(): value for key, value in info.items() if value}
        revision = next((fields[key] for key in (*_REVISIONS, *_TIMES) if key in fields), None)
        if revision is None:
            raise StoreError(
                f"{_shown(url)}, which depends_on names, has no ETag, revision or date.",
                fix=lambda front_end: (
                    f"Remove it, and use the {front_end.spell('version')} option instead."
                ),
            )
        found.append((name.removeprefix(path), info.get("size"), str(revision)))
    return found
