"""The options that every entry point shares, and the environment variables behind them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

import msgspec

from ray_ckpt.errors import ConfigError

Mode = Literal["auto", "restore", "require", "off"]
Network = Literal["host", "private"]
Location = str | os.PathLike[str]


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What the user chose. None leaves the choice to the environment of the replica's node."""

    store: str | None = None
    storage_options: dict[str, Any] = {}
    version: str | None = None
    depends_on: tuple[str, ...] = ()
    network: Network = "host"
    mode: Mode | None = None
    publishing: bool = False  # a build job, to which a copy in the node cache proves nothing
    stock: bool = False  # the benchmarks' baseline: the driver and CRIU move everything

    @classmethod
    def parse(
        cls,
        *,
        store: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        depends_on: Location | Iterable[Location] = (),
        network: Network = "host",
        mode: Mode | None = None,
    ) -> "Options":
        """Check the options as a user gave them."""
        if isinstance(depends_on, str | os.PathLike) or not isinstance(depends_on, Iterable):
            depends_on = [depends_on]
        if not isinstance(storage_options, Mapping | None):
            raise ConfigError("storage_options must be a dict of the file system's settings.")
        if not isinstance(version, str | int | None):
            raise ConfigError(f"version must be a string such as 'v2', not {version!r}.")
        _choose("network", network, get_args(Network))
        if mode is not None:
            _choose("mode", mode, get_args(Mode))
        return cls(
            store=None if store is None else _location("store", store),
            storage_options=dict(storage_options or {}),
            version=None if version is None else str(version),
            depends_on=tuple(_location("depends_on", item) for item in depends_on),
            network=network,
            mode=mode,
        )

    @property
    def effective_mode(self) -> Mode:
        mode: Any = self.mode or os.environ.get("RAY_CKPT_MODE") or "auto"
        _choose("RAY_CKPT_MODE", mode, get_args(Mode))
        return mode  # type: ignore[no-any-return]

    @property
    def effective_store(self) -> str:
        data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
        default = os.path.join(data, "ray-ckpt", "snapshots")
        return self.store or os.environ.get("RAY_CKPT_STORE") or default


def cache_dir() -> str:
    """The node cache's folder, which also holds what this node remembers."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = os.environ.get("RAY_CKPT_CACHE_DIR") or os.path.join(home, "ray-ckpt")
    return os.path.abspath(os.path.expanduser(chosen))


def sealing_key() -> str | None:
    return os.environ.get("RAY_CKPT_KEY") or None


def criu_override() -> str | None:
    return os.environ.get("RAY_CKPT_CRIU") or None


def _choose(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ConfigError(f"{name} is {value!r}. Use one of: {', '.join(allowed)}.")


def _location(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"{name} must be a path or a URL, not {value!r}.")
    return text
