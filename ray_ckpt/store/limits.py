"""The store's settings in the environment."""

import math
import os
import re

from ray_ckpt.errors import ConfigError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(name: str, text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ConfigError(f"{name} is {text!r}. Give a size such as 500MB or 40GiB.")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def cache_size() -> int | None:
    return _size("RAY_CKPT_CACHE_SIZE")


def ram_cache_size() -> int | None:
    return _size("RAY_CKPT_RAM_CACHE_SIZE")


def ram_cache_dir() -> str | None:
    """Whoever names a cache folder gets nothing outside it, unless they name this one too."""
    if chosen := os.environ.get("RAY_CKPT_RAM_CACHE_DIR"):
        return os.path.abspath(os.path.expanduser(chosen))
    return None if os.environ.get("RAY_CKPT_CACHE_DIR") else f"/dev/shm/ray-ckpt-{os.geteuid()}"


def stall_seconds() -> float:
    """How long the store may make no progress."""
    text = os.environ.get("RAY_CKPT_STORE_TIMEOUT") or "20"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise ConfigError(f"RAY_CKPT_STORE_TIMEOUT is {text!r}. Give seconds, from 1 to 86400.")
    return seconds


def _size(name: str) -> int | None:
    text = os.environ.get(name)
    return parse_size(name, text) if text else None
