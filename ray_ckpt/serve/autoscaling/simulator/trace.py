"""Reads a trace of requests from a CSV or JSON Lines file."""

import csv
import io
import itertools
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator

import fsspec

from ray_ckpt.errors import ConfigError
from ray_ckpt.serve.autoscaling.simulator import cells
from ray_ckpt.serve.autoscaling.simulator.cells import UNITS, BadLine, Column
from ray_ckpt.serve.autoscaling.simulator.model import Progress, Request, Service, no_progress

SEPARATORS = ",;\t| "
HEADER_WITHIN_LINES = 50  # Titles and comments may come before the header.
LONGEST_REQUEST_S = 86_400
# The three columns that a trace needs, and the names that each may have.
COLUMNS = {
    "TIMESTAMP": r"(timestamp|time|datetime|arrival|arrivaltime|arrivedat|epoch|ts)"
    r"(?P<unit>s|ms|us|ns)?(utc)?",
    "ContextTokens": r"(num)?(context|prompt|input|request|prefill)(tokens|length)",
    "GeneratedTokens": r"(num)?(generated|completion|output|response|decode)(tokens|length)",
}

# A line number and the fields on that line: first the header's, then those of each request.
Rows = Iterator[tuple[int, list[str]]]


def read_trace(
    path: str | os.PathLike[str],
    service: Service,
    time_unit: str | None = None,
    progress: Progress = no_progress,
) -> list[Request]:
    """Return the file's requests in order of arrival, with the first at time 0."""
    if time_unit not in (None, *UNITS):
        raise ConfigError(f"--time-unit is {time_unit!r}.", fix=f"Use one of: {', '.join(UNITS)}.")
    try:
        with fsspec.filesystem("file").open(os.path.abspath(path), compression="infer") as file:
            data = file.read()
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the trace {path}: {cause}.") from error
    # Numbers and dates are ASCII, so replacing other bytes makes any 8-bit encoding readable.
    # Some DOS programs end a file with Ctrl-Z.
    text = data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")
    try:
        return _parse(text, service, time_unit, progress)
    except BadLine as error:
        raise ConfigError(f"{path}, {error}") from None


def _parse(text: str, service: Service, unit: str | None, progress: Progress) -> list[Request]:
    lines = io.StringIO(text, newline=None).readlines() or [""]
    # A JSON array, or JSON after a comment or a Markdown fence, must get an error about JSON.
    is_json = bool(re.match(r"([\s\[]|[#/`].*\n)*+\{", text))
    rows = _json_rows(lines) if is_json else _csv_rows(lines)
    header_line, names = next(rows)
    line_numbers: list[int] = []
    columns = {at: Column(names[at], line_numbers, []) for at in _positions(names, header_line)}
    last = max(columns)
    for line, row in rows:
        if len(row) <= last or any(row[len(names) :]):
            raise BadLine(
                line,
                f"it has {len(row)} fields and the header has {len(names)}. Quote values that "
                "contain the separator, and remove lines that are not requests.",
            )
        line_numbers.append(line)
        for at, column in columns.items():
            column.texts.append(row[at])
        if not line % 10_000:
            progress("Reading", line / len(lines))
    if not line_numbers:
        raise BadLine(header_line, "no requests follow the header.")

    times, *token_columns = columns.values()
    durations = list(map(service.duration, *map(cells.token_counts, token_columns)))
    for line, duration in zip(line_numbers, durations, strict=True):
        if duration > LONGEST_REQUEST_S:
            raise BadLine(line, "this request would run for over a day. Check its tokens.")
    if not unit and (named := _match("TIMESTAMP", times.name)):
        unit = named["unit"]
    # The Mooncake traces count milliseconds. Ten digits or more are an epoch time.
    if not unit and is_json and all(it.isdecimal() and len(it) < 10 for it in times.texts):
        unit = "ms"
    return sorted(map(Request, cells.arrival_times(times, unit), durations))


def _match(column: str, name: str) -> re.Match[str] | None:
    """Whether `name` is a name for one of COLUMNS, whatever its letter case and punctuation."""
    return re.fullmatch(COLUMNS[column], re.sub(r"[^a-z0-9]", "", name.lower()))


def _missing(names: list[str]) -> list[str]:
    return [column for column in COLUMNS if not any(_match(column, name) for name in names)]


def _positions(names: list[str], line: int) -> Iterator[int]:
    """Yield the position in the header of each of COLUMNS."""
    if missing := _missing(names):
        raise BadLine(
            line,
            f"found no column named {' or '.join(missing)}. A trace needs {','.join(COLUMNS)}, "
            "as a CSV header or as JSON keys. Is it a workbook? Export it as CSV.",
        )
    for column in COLUMNS:
        found = [name for name in names if _match(column, name)]
        if len(found) > 1:
            both = " and ".join(map(repr, found))
            raise BadLine(line, f"{both} could each be {column}. Rename one.")
        yield names.index(found[0])


def _csv_rows(lines: list[str]) -> Rows:
    # The header is the first line that some separator splits into the most of COLUMNS.
    start, separator = min(
        itertools.product(range(min(len(lines), HEADER_WITHIN_LINES)), SEPARATORS),
        key=lambda pair: len(_missing(lines[pair[0]].split(pair[1]))),
    )
    after = ("\n" if line.lstrip().startswith("#") else line for line in lines[start + 1 :])
    table = [lines[start], *after]
    # Without `strict`, a quote that is never closed would swallow the rest of the file.
    reader = csv.reader(table, delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    header = None
    try:
        for fields in reader:
            row = [field.strip().lstrip("\ufeff") for field in fields]
            # Skip empty rows, and the header where files that were joined together repeat it.
            if header is None or (any(row) and row != header):
                yield line, row
            header = header or row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise BadLine(line, f"{error}. Check its quotes.") from None


def _json_rows(lines: list[str]) -> Rows:
    """The keys of the first object serve as the header."""
    names = None
    for line, text in enumerate(lines, 1):
        if (text := text.strip().lstrip("\ufeff")) and not text.startswith("#"):
            try:
                request = json.loads(text)
            except (ValueError, RecursionError):
                request = None
            if not isinstance(request, dict):
                raise BadLine(line, "this is not a JSON object. Write one on each line.")
            if names is None:
                names = list(request)
                yield line, names
            yield line, [str(request.get(name, "")) for name in names]
