"""Hides the one name in a Kubernetes ConfigMap, Secret or projected volume that differs by pod.

In such a volume, a file `f` is a link to `..data/f`, and `..data` is a link to a folder whose name
is a timestamp. Recorded paths say `..data` for that folder, and listings leave it out.
"""

import re

_VERSION = r"\.\.\d{4}(_\d\d){5}\.\d+"


def stable(path: str) -> str:
    """The path with `..data` in place of the timestamped folder."""
    return re.sub(rf"(?<![^/]){_VERSION}(?![^/])", "..data", path) if "..2" in path else path


def is_internal(name: bytes) -> bool:
    return name.startswith(b"..") and bool(re.fullmatch(rf"{_VERSION}|\.\.data_tmp".encode(), name))
