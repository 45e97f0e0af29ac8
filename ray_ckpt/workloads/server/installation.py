"""A server's package in this environment, examined without the seconds that its import takes."""

import importlib.util
import os
import sys
from contextlib import suppress

import msgspec

from ray_ckpt.errors import ConfigError
from ray_ckpt.inputs.own_code import code_digest


class Installation(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    package: str  # also the name of our extra that installs it

    def locate(self) -> str:
        """The package's folder."""
        spec = importlib.util.find_spec(self.package)
        if spec is None or spec.origin is None:
            raise ConfigError(
                f"{self.name} is not installed for {sys.executable}. "
                f"Run: pip install 'ray-ckpt[{self.package}]'"
            )
        return os.path.dirname(spec.origin)

    def version(self) -> str:
        with suppress(OSError), open(os.path.join(self.locate(), "_version.py")) as file:
            for line in file:
                if line.startswith("__version__ ="):
                    return line.rpartition("=")[2].strip(" '\"\n")
        return "of unknown version"

    def launcher_code(self) -> str:
        """A digest of our own package for this server, such as sglang_ext."""
        return code_digest(sys.modules[f"{self.package}_ext"].__path__[0])
