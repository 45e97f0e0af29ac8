"""Has the server's real parser confirm how the launcher read the flags, before the server starts.

Another version of the server may have a spelling that the launcher's table lacks. A secret spelt
that way would enter the snapshot, and a refused flag would go unnoticed. The unread flags are part
of the lookup key, so a command line that fails this check never has a snapshot to restore.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from ray_ckpt.workloads.server.flags import FlagTable, flag_for, read

# Runs the server's parser on flags that name no model. Returns the value of each field.
Parse = Callable[[list[str]], dict[str, Any]]


def check(words: list[str], table: FlagTable, parse: Parse) -> tuple[list[str], str | None]:
    """Returns the server's command line, and the reason if it cannot be snapshotted.

    `words` is from `Flags.words`. A wrong flag ends this process with the server's own error.
    """
    defaults = parse([])
    unsupported = [
        flag for flag, field in table.added_if_supported.items() if field not in defaults
    ]
    words = _save_config([word for word in words if word not in unsupported], "config.yaml")
    unread = read(words, table).without(table.fields)
    parsed = parse(_save_config(unread.words(), "unread.yaml"))
    for field in table.fields:
        # Turning a switch off, as in --no-numa-bind, is harmless.
        if parsed.get(field) != defaults.get(field) and parsed.get(field) is not False:
            return words, f"another flag sets {flag_for(field)}, so write that flag in its place"
    return words, None


def misread(
    words: list[str], settings: dict[str, Any], table: FlagTable, parse: Parse
) -> list[str]:
    """Return the names of those settings to which the flags do not give the same value.

    A front end has made `words` from `settings`, which are keyword arguments of the server's
    Python API. The parser may read a value differently, or have another default.
    """
    try:
        parsed = parse(read(words, table).without([table.model_field]).words())
    except SystemExit:  # the parser has printed its error
        return ["a setting that its log names"]
    return [
        name
        for name, value in settings.items()
        if name not in parsed or not _is_read_as(value, parsed[name])
    ]


def _is_read_as(value: Any, parsed: Any) -> bool:
    if isinstance(value, dict) and dataclasses.is_dataclass(parsed):
        return True  # vLLM has validated the JSON as one of its config classes, as its API does
    if isinstance(value, list) and isinstance(parsed, list | tuple):
        return len(value) == len(parsed) and all(map(_is_read_as, value, parsed))
    return bool(value == parsed)


def _save_config(words: list[str], name: str) -> list[str]:
    """Write the text that follows --config to a file, and put the file's path in its place.

    The server cannot be given the user's own file, because that may contain secrets.
    """
    if "--config" not in words:
        return words
    at = words.index("--config") + 1
    path = os.path.join(os.environ["RAY_CKPT_RUN_DIR"], name)
    with open(path, "w") as file:
        file.write(words[at])
    return [*words[:at], path, *words[at + 1 :]]
