"""The options, exit statuses and ways of printing that several subcommands share."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from ray_ckpt.cli.setting_flags import read_flags
from ray_ckpt.errors import ConfigError, NoSnapshot
from ray_ckpt.settings import OPTIONS, Options

if TYPE_CHECKING:
    from ray_ckpt.store.inventory import Item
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


def store_changes(store: str | None, storage_options: str | None) -> dict[str, Any]:
    """Return the options that --store and --storage-options override."""
    return read_flags({"store": store, "storage_options": storage_options}, OPTIONS)


@contextmanager
def opened(store: str | None, storage_options: str | None) -> Iterator["Repository"]:
    """Yield the store. If the block finds no snapshot, exit with the status NOT_FOUND."""
    from ray_ckpt.store.repository import Repository

    options = Options().updated(store_changes(store, storage_options))
    try:
        yield Repository(options.effective_store, options.storage_options)
    except NoSnapshot as error:
        raise fail(NOT_FOUND, str(error)) from None


@contextmanager
def selected(
    key: str, store: str | None, storage_options: str | None
) -> Iterator[tuple["Repository", list["Item"]]]:
    """Like `opened`, and also yield the snapshots that match a KEY or KEY/ID argument."""
    from ray_ckpt.store.inventory import select

    with opened(store, storage_options) as repository:
        yield repository, select(repository.catalog, key)


@contextmanager
def importing_extra(extra: str, need: str) -> Iterator[None]:
    """Encloses imports that need an optional package. `need` says what needs which package."""
    try:
        yield
    except ModuleNotFoundError as error:
        fix = f"Run: pip install 'ray-ckpt[{extra}]'"
        raise ConfigError(f"{need} ({error}).", fix=fix) from None


def warn(message: str) -> None:
    print(f"ray-ckpt: {printable(message)}", file=sys.stderr)


def fail(status: int, message: str) -> typer.Exit:
    """Print the message, and return the exception that exits with this status."""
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
