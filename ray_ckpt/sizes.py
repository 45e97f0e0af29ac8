"""Sizes in bytes, as people write and read them."""

import re

from ray_ckpt.errors import ConfigError

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(name: str, text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ConfigError(f"{name} is {text!r}.", fix="Give a size such as 500MB or 40GiB.")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
