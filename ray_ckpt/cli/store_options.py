"""Options and output helpers shared by the commands that use a store."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from ray_ckpt.cli.setting_flags import read_flags
from ray_ckpt.errors import NoSnapshot
from ray_ckpt.settings import OPTIONS, Options

if TYPE_CHECKING:
    from ray_ckpt.store.repository import Repository

# Exit statuses. main() uses 1 for any other failure, and 2 for a wrong command line.
NOT_FOUND = 3
DAMAGED = 4
PINNED = 5

Key = Annotated[str, typer.Argument(help="KEY or KEY/ID, as `ls` shows them. A prefix will do.")]
Store = Annotated[str | None, typer.Option(help="A folder or URL. Default: RAY_CKPT_STORE.")]
StorageOptions = Annotated[
    str | None, typer.Option(help="The file system's settings, as a JSON object.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]


def parse_options(store: str | None, storage_options: str | None) -> Options:
    flags = {"store": store, "storage_options": storage_options}
    return Options().updated(read_flags(flags, OPTIONS))


@contextmanager
def opened(store: str | None, storage_options: str | None) -> Iterator["Repository"]:
    from ray_ckpt.store.repository import Repository

    options = parse_options(store, storage_options)
    try:
        yield Repository(options.effective_store, options.storage_options)
    except NoSnapshot as error:
        raise fail(NOT_FOUND, str(error)) from None


def warn(message: str) -> None:
    print(f"ray-ckpt: {printable(message)}", file=sys.stderr)


def fail(status: int, message: str) -> typer.Exit:
    warn(message)
    return typer.Exit(status)


def print_json(value: Any) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print plain columns that are never cut short, so that a lookup key can be copied."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def printable(text: str) -> str:
    """Escape control characters, so that a manifest cannot send terminal escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def show_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
