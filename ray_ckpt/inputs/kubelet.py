"""The layout of a ConfigMap, Secret or projected volume: `f -> ..data/f`, `..data -> ..TIME`.

The last name differs in every pod, so paths go by `..data` and listings leave it out.
"""

import re

_VERSION = r"\.\.\d{4}(_\d\d){5}\.\d+"


def stable(path: str) -> str:
    return re.sub(rf"(?<![^/]){_VERSION}(?![^/])", "..data", path) if "..2" in path else path


def is_internal(name: bytes) -> bool:
    return name.startswith(b"..") and bool(re.fullmatch(rf"{_VERSION}|\.\.data_tmp".encode(), name))
