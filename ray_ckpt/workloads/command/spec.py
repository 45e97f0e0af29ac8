"""What the user asked to launch, checked."""

import os
import re
from collections.abc import Sequence

import msgspec

from ray_ckpt.errors import ConfigError


class Spec(msgspec.Struct, frozen=True, kw_only=True):
    argv: list[str]
    port: int
    ready: str | None = None  # a path that answers 200
    warmup: str | None = None  # a file of requests
    timeout: float | None = None  # without one, a start fails when the command stops working

    @classmethod
    def parse(
        cls,
        command: Sequence[str],
        port: int,
        ready: str | None = None,
        warmup: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> "Spec":
        """No message repeats an argument of the command, since it may be a secret."""
        words: Sequence[object] = command if isinstance(command, list | tuple) else ()
        if not words or not all(type(it) in (str, int, float) or _is_path(it) for it in words):
            raise ConfigError(
                "The command must be a list with one argument in each item, such as "
                "['uvicorn', 'main:app']. In YAML, quote JSON, true and false."
            )
        if any("\0" in str(word) for word in words):
            raise ConfigError("An argument of the command holds a NUL character. Take it out.")
        if type(port) is not int or not 0 < port <= 0xFFFF:
            raise ConfigError(f"The port is {port!r}. Give the command's own, from 1 to 65535.")
        if ready is not None and not is_url_path(ready):
            raise ConfigError("The ready path must be like /health: no host, and no spaces.")
        if not (warmup is None or isinstance(warmup, str) or _is_path(warmup)):
            raise ConfigError("warmup must be the path of a file of requests.")
        if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
            raise ConfigError(f"The timeout is {timeout!r}. Give seconds, such as 600.")
        file = None if warmup is None else os.fspath(warmup)
        return cls(argv=list(map(str, words)), port=port, ready=ready, warmup=file, timeout=timeout)


def is_url_path(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("/[!-~]*", value))


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s/]+)):([0-9]{1,5})", text)
    if not found or int(found[3]) > 0xFFFF:
        raise ConfigError(
            f"--listen is {text!r}. Give HOST:PORT, such as 127.0.0.1:8001 or [::]:8001."
        )
    return found[1] or found[2], int(found[3])


def find_executable(name: str) -> str:
    """The absolute path that a shell would run. Links stay: a virtual environment goes by them."""
    folders = [""] if os.sep in name else os.get_exec_path()
    paths = [os.path.join(os.getcwd(), folder, name).replace("/./", "/") for folder in folders]
    files = list(filter(os.path.isfile, paths))
    if runnable := [path for path in files if os.access(path, os.X_OK)]:
        return runnable[0]
    if files:
        raise ConfigError(f"Cannot run {files[0]}: it is not executable. Use chmod +x.")
    first, *rest = re.split(r"[\s=]", name)
    if rest:
        raise ConfigError(
            f"Cannot run '{first}...': there is no such program. Give each argument by itself, "
            "and put `env` before variables or `sh -c` before a shell command."
        )
    where = "there is no such file" if os.sep in name else "it is not on PATH"
    raise ConfigError(f"Cannot run {name!r}: {where}.")


def _is_path(value: object) -> bool:
    return isinstance(value, os.PathLike)
