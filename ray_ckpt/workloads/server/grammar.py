"""A description of the installed server's parser, which takes seconds to import.

It is derived once for each installation, and kept in the node cache and in the store.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import xxhash

from ray_ckpt import __version__, settings
from ray_ckpt.errors import ConfigError
from ray_ckpt.inputs.own_code import code_digest
from ray_ckpt.store.repository import Repository
from ray_ckpt.workloads.server.errors import Declined


class Flag(msgspec.Struct, array_like=True, gc=False):
    dest: str
    nargs: int | str | None
    type: str | None = None  # the converter's name; None if the action does more than store
    choices: list[str] | None = None
    sets: dict[str, Any] | None = None  # the effect of a flag that takes no value
    rejected: bool = False  # --help, and flags that were removed


class Grammar(msgspec.Struct):
    flags: dict[str, Flag]  # by each of their spellings
    defaults: dict[str, Any]
    config_switches: list[str] = []  # the keys of a --config file that take no value
    config_refused: list[str] = []


class Installation(msgspec.Struct, frozen=True, kw_only=True):
    """A server's package in this environment, found without importing it."""

    name: str
    package: str  # and the name of our extra that installs it
    describer: str  # our module that runs inside.describe.main
    parser_sources: Sequence[str]  # the files and folders of the package that define its flags

    def locate(self) -> str:
        """Its folder."""
        spec = importlib.util.find_spec(self.package)
        if spec is None or spec.origin is None:
            raise ConfigError(
                f"{self.name} is not installed for {sys.executable}. "
                f"Run: pip install 'ray-ckpt[{self.package}]'"
            )
        return os.path.dirname(spec.origin)

    def version(self) -> str:
        for line in _read(os.path.join(self.locate(), "_version.py")).decode().splitlines():
            if line.startswith("__version__ ="):
                return line.rpartition("=")[2].strip(" '\"")
        return "of unknown version"

    def check_flags(self, flags: list[str]) -> int:
        import subprocess

        return subprocess.call([sys.executable, "-P", "-m", self.describer, "check", *flags])

    def grammar(self, options: settings.Options, announce: Callable[[str], None]) -> Grammar:
        name = f"{self.package}-flags-{self._fingerprint()}"
        path = os.path.join(settings.cache_dir(), f"{name}.json")
        if grammar := _decode(_read(path)):
            return grammar
        repo = Repository(options.effective_store, options.storage_options)
        data = repo.note(name) or b""
        if not (grammar := _decode(data)):
            announce(f"Reading this {self.name}'s flags, once")
            data = self._derive()
            grammar = msgspec.json.decode(data, type=Grammar)
            repo.keep_note(name, data)
        _keep(path, data)
        return grammar

    def launcher_code(self) -> str:
        """A digest of our package for this server."""
        ours = sys.modules[self.describer.partition(".")[0]]
        return code_digest(ours.__path__[0])

    def _fingerprint(self) -> str:
        """By content: a checkout changes its flags without changing its version."""
        folder = self.locate()
        paths = [os.path.join(os.path.dirname(__file__), "inside", "describe.py")]
        for name in ("_version.py", *self.parser_sources):
            paths.append(path := os.path.join(folder, name))
            with contextlib.suppress(OSError), os.scandir(path) as entries:
                paths += sorted(entry.path for entry in entries if entry.name.endswith(".py"))
        ours = f"{__version__} {self.launcher_code()}".encode()
        return xxhash.xxh3_64_hexdigest(b"".join([ours, *map(_read, paths)]))

    def _derive(self) -> bytes:
        import subprocess
        import tempfile

        with tempfile.TemporaryFile() as out:
            done = subprocess.run(
                [sys.executable, "-P", "-m", self.describer, "describe", str(out.fileno())],
                pass_fds=[out.fileno()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
            if done.returncode != 0:
                last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise Declined(f"Cannot read the flags of {self.name} {self.version()}: {last}.")
            out.seek(0)
            return out.read()


def _decode(data: bytes) -> Grammar | None:
    try:
        return msgspec.json.decode(data, type=Grammar)
    except ValueError:
        return None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _keep(path: str, data: bytes) -> None:
    partial = f"{path}.{os.urandom(4).hex()}"
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        os.replace(partial, path)
    except OSError:  # the next launch asks the store again
        with contextlib.suppress(OSError):
            os.unlink(partial)
