"""Recognises what Kubernetes adds to a pod: hidden names in volumes, and variables for Services.

In a ConfigMap, Secret or projected volume, a file `f` is a link to `..data/f`, and `..data` is a
link to a folder whose name is a timestamp. Recorded paths say `..data` for that folder, and
listings leave it out.
"""

import re
from collections.abc import Mapping

_VERSION = r"\.\.\d{4}(_\d\d){5}\.\d+"
_PROTOCOLS = ("TCP", "UDP", "SCTP")
_SCHEME = "(tcp|udp|sctp)://"
# What follows a Service's name in its variables, as in Kubernetes' pkg/kubelet/envvars. The one
# other ending is a plain _PORT, which is also common in users' own variables.
_SERVICE_ENDING = r"_SERVICE_(HOST|PORT(_\w+)?)|_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?"


def stable(path: str) -> str:
    """The path with `..data` in place of the timestamped folder."""
    return re.sub(rf"(?<![^/]){_VERSION}(?![^/])", "..data", path) if "..2" in path else path


def is_internal(name: bytes) -> bool:
    return name.startswith(b"..") and bool(re.fullmatch(rf"{_VERSION}|\.\.data_tmp".encode(), name))


def is_service_variable(name: str, env: Mapping[str, str]) -> bool:
    """Whether Kubernetes set the variable for a Service, unlike a user's own DB_SERVICE_HOST."""
    # Try each way to split the name, because a Service may be called "db-service" or "db-port".
    for split in re.finditer("(?=_SERVICE_|_PORT)", name):
        service = name[: split.start()]
        ending = name[split.start() :]
        if ending == "_PORT":  # users often replace this one with a number of their own
            fits = bool(re.match(_SCHEME, env.get(name, "")))
        else:
            fits = bool(re.fullmatch(_SERVICE_ENDING, ending))
        if fits and _is_service(service, env):
            return True
    return False


def has_service_ending(name: str) -> bool:
    """Whether the name alone suggests a Service's variable. One that ends in _PORT may be too."""
    return bool(re.search(rf"({_SERVICE_ENDING})$", name))


def _is_service(service: str, env: Mapping[str, str]) -> bool:
    """Whether NAME_PORT or NAME_PORT_*_ADDR repeats NAME_SERVICE_HOST, as both do for a Service.

    One is enough, because the user or a Service with a similar name may have replaced the other.
    """
    if not (host := env.get(f"{service}_SERVICE_HOST")):
        return False
    if re.fullmatch(rf"{_SCHEME}\[?{re.escape(host)}\]?:\d+", env.get(f"{service}_PORT", "")):
        return True
    port = env.get(f"{service}_SERVICE_PORT")
    return any(env.get(f"{service}_PORT_{port}_{it}_ADDR") == host for it in _PROTOCOLS)
