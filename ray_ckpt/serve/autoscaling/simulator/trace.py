"""Reads a trace of requests: CSV as people and spreadsheets export it, or JSON Lines."""

import csv
import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import fsspec

from ray_ckpt.errors import ConfigError
from ray_ckpt.serve.autoscaling.simulator import cells
from ray_ckpt.serve.autoscaling.simulator.model import Progress, Request, Service, no_progress

SEPARATORS = ",;\t| "
HEADER_WITHIN = 50  # lines; titles and comments may come before it
LONGEST_REQUEST_S = 86_400
NAMES = {
    "TIMESTAMP": r"(timestamp|time|datetime|arrival|arrivaltime|arrivedat|epoch|ts)"
    r"(?P<unit>s|ms|us|ns)?(utc)?",
    "ContextTokens": r"(num)?(context|prompt|input|request|prefill)(tokens|length)",
    "GeneratedTokens": r"(num)?(generated|completion|output|response|decode)(tokens|length)",
}


class _Header(NamedTuple):
    lines: int  # up to and including it
    separator: str
    names: list[str]
    columns: list[int]  # in the order of NAMES


def read_trace(
    path: str | os.PathLike[str],
    service: Service,
    time_unit: str | None = None,
    progress: Progress = no_progress,
) -> list[Request]:
    """The file's requests in order of arrival, the first at time 0."""
    if time_unit is not None and time_unit not in cells.UNITS:
        raise ConfigError(f"--time-unit is {time_unit!r}. Use one of: {', '.join(cells.UNITS)}.")
    try:
        with fsspec.filesystem("file").open(os.path.abspath(path), compression="infer") as file:
            data = file.read()
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the trace {path}: {cause}.") from error
    # Every cell that we read is ASCII but for its spaces, so any 8-bit encoding will do.
    text = data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")
    try:
        return _parse(text, service, time_unit, progress)
    except cells.BadLine as error:
        raise ConfigError(f"{path}, line {error.line}: {error}") from None


def _parse(text: str, service: Service, unit: str | None, progress: Progress) -> list[Request]:
    lines = io.StringIO(text, newline=None).readlines()
    is_json = bool(re.match(r"\s*\{", text))
    header = _json_header(lines) if is_json else _find_header(lines)
    numbers: list[int] = []
    times, context, generated = (cells.Column(header.names[i], numbers, []) for i in header.columns)
    first, second, third = header.columns
    for number, row in (_json_rows if is_json else _rows)(lines, header):
        numbers.append(number)
        times.texts.append(row[first])
        context.texts.append(row[second])
        generated.texts.append(row[third])
        if not number % 10_000:
            progress("Reading", number / len(lines))
    if not numbers:
        raise cells.BadLine(header.lines, "no requests follow the header.")
    durations = list(map(service.duration, cells.counts(context), cells.counts(generated)))
    for number, duration in zip(numbers, durations, strict=True):
        if duration > LONGEST_REQUEST_S:
            raise cells.BadLine(number, "this request would run for over a day. Check its tokens.")
    named = re.fullmatch(NAMES["TIMESTAMP"], _plain(times.name))
    unit = unit or (named["unit"] if named else None)
    # As in the Mooncake traces. Ten digits or more are an epoch time.
    if not unit and is_json and all(it.isdecimal() and len(it) < 10 for it in times.texts):
        unit = "ms"
    return sorted(map(Request, cells.offsets(times, unit), durations))


def _json_header(lines: list[str]) -> _Header:
    number, first = next(_objects(lines))
    names = list(first)
    found = _match(names, number)
    if missing := [role for role in NAMES if role not in found]:
        raise cells.BadLine(
            number,
            f"found no key for {' or '.join(missing)}. A request needs timestamp, input_length "
            "and output_length.",
        )
    return _Header(number, "", [names[at] for at in found.values()], [0, 1, 2])


def _json_rows(lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    for number, request in _objects(lines):
        yield number, [str(request.get(name, "")) for name in header.names]


def _objects(lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                request = json.loads(line)
            except (ValueError, RecursionError):
                request = None
            if not isinstance(request, dict):
                raise cells.BadLine(number, "this is not a JSON object. Write one on each line.")
            yield number, request


def _match(names: list[str], line: int) -> dict[str, int]:
    """The position of each of NAMES that is there."""
    found = {
        role: [at for at, name in enumerate(names) if re.fullmatch(pattern, _plain(name))]
        for role, pattern in NAMES.items()
    }
    for role, columns in found.items():
        if len(columns) > 1 and all(found.values()):
            both = " and ".join(repr(names[column]) for column in columns)
            raise cells.BadLine(line, f"{both} could each be {role}. Rename one.")
    return {role: columns[0] for role, columns in found.items() if columns}


def _find_header(lines: list[str]) -> _Header:
    nearest: tuple[int, int, list[str]] = (0, 1, list(NAMES))
    for number, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator in SEPARATORS:
            try:
                names = [name.strip() for name in next(_reader([line], separator), [])]
            except csv.Error:
                continue
            found = _match(names, number)
            if len(found) == len(NAMES):
                return _Header(number, separator, names, list(found.values()))
            if len(found) > nearest[0]:
                nearest = (len(found), number, [role for role in NAMES if role not in found])
    _, number, missing = nearest
    raise cells.BadLine(
        number,
        f"found no column named {' or '.join(missing)}. A trace needs the header "
        f"{','.join(NAMES)}. Is it a workbook? Export it as CSV.",
    )


def _rows(lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    body = ("\n" if line.lstrip().startswith("#") else line for line in lines[header.lines :])
    reader = _reader(body, header.separator)
    ended, last = header.lines, max(header.columns)
    try:
        for raw in reader:
            line, ended = ended + 1, header.lines + reader.line_num
            row = list(map(str.strip, raw))
            if not any(row) or [row[0].lstrip("\ufeff"), *row[1:]] == header.names:
                continue  # joined files repeat their header
            if len(row) <= last or any(row[len(header.names) :]):
                raise cells.BadLine(
                    line,
                    f"it has {len(row)} fields and the header has {len(header.names)}. Quote "
                    f"values that contain {header.separator!r}, and remove lines that are not "
                    "requests.",
                )
            yield line, row
    except csv.Error as error:
        raise cells.BadLine(ended + 1, f"{error}. Check its quotes.") from None


def _reader(lines: Iterable[str], separator: str) -> Any:
    # Without `strict`, a quote that is never closed swallows the rest of the file.
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
