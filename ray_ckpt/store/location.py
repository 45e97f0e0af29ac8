"""Parses a store's URL without importing fsspec."""

import os
import re

import msgspec

from ray_ckpt.errors import ConfigError

_URL = re.compile(r"((?:[A-Za-z][A-Za-z0-9+._-]*::)*[A-Za-z][A-Za-z0-9+._-]*)://(.*)", re.DOTALL)
_EXAMPLES = "Use a folder such as /srv/snapshots, or a URL such as s3://bucket/snapshots."


class Location(msgspec.Struct, frozen=True):
    url: str  # For a local store, this is an absolute path.
    is_local: bool

    @classmethod
    def parse(cls, text: str) -> "Location":
        if not text.strip() or "\0" in text:
            raise ConfigError(f"The store is {text!r}.", fix=_EXAMPLES)
        match = _URL.fullmatch(text.strip())
        if match is None:
            if text.startswith("file:/"):
                return cls._local(text.removeprefix("file:"))
            if "://" in text or re.match(r"(?i)(s3a?|gc?s|az|abfss?|https?)(:|//)", text):
                raise ConfigError(
                    f"The store {hide_secrets(text)!r} is not a valid URL.", fix=_EXAMPLES
                )
            return cls._local(text)
        scheme, rest = match[1].lower(), match[2]
        if not rest.strip("/"):
            raise ConfigError(f"The store {text!r} names no bucket or folder.", fix=_EXAMPLES)
        if scheme in ("file", "local"):
            path = rest.removeprefix("localhost") if rest[:10] == "localhost/" else rest
            if not path.startswith(("/", "~", ".")):
                raise ConfigError(
                    f"The store {text!r} lacks the third slash of {scheme}:///{path}.",
                    fix=_EXAMPLES,
                )
            return cls._local(path)
        return cls(f"{scheme}://{rest.rstrip('/')}", False)

    @classmethod
    def _local(cls, path: str) -> "Location":
        return cls(os.path.abspath(os.path.expanduser(path)), True)

    def __str__(self) -> str:
        return self.url if self.is_local else hide_secrets(self.url)


def hide_secrets(text: str) -> str:
    """Remove passwords and signed queries from the URLs in `text`, so that it can be logged."""
    text = re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)
