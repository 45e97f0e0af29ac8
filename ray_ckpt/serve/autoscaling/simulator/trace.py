"""Reads a CSV file of requests as people and spreadsheets export it."""

import codecs
import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ray_ckpt.errors import ConfigError
from ray_ckpt.serve.autoscaling.simulator import cells
from ray_ckpt.serve.autoscaling.simulator.model import Request, Service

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
    path: str | os.PathLike[str], service: Service, time_unit: str | None = None
) -> list[Request]:
    """The file's requests in order of arrival, the first at time 0."""
    if time_unit is not None and time_unit not in cells.UNITS:
        raise ConfigError(f"--time-unit is {time_unit!r}. Use one of: {', '.join(cells.UNITS)}.")
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise ConfigError(f"Cannot read the trace {path}: {error.strerror}.") from error
    try:
        return _parse(_decode(data), service, time_unit)
    except cells.BadLine as error:
        raise ConfigError(f"{path}, line {error.line}: {error}") from None


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise cells.BadLine(1, "this is an archive or a workbook. Export it as CSV.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    # Every cell that we read is ASCII but for its spaces, so other encodings need no guessing.
    return data.decode(encoding, errors="replace").rstrip("\x1a")


def _parse(text: str, service: Service, time_unit: str | None) -> list[Request]:
    lines = io.StringIO(text, newline=None).readlines()
    header = _find_header(lines)
    rows = list(_rows(lines, header))
    if not rows:
        raise cells.BadLine(header.lines, "no requests follow the header.")
    times, context, generated = (
        [cells.Cell(line, header.names[column], row[column]) for line, row in rows]
        for column in header.columns
    )
    durations = list(map(service.duration, cells.counts(context), cells.counts(generated)))
    for (line, _), duration in zip(rows, durations, strict=True):
        if duration > LONGEST_REQUEST_S:
            raise cells.BadLine(line, "this request would run for over a day. Check its tokens.")
    named = re.fullmatch(NAMES["TIMESTAMP"], _plain(times[0].column))
    arrivals = cells.offsets(times, time_unit or (named["unit"] if named else None))
    return sorted(map(Request, arrivals, durations))


def _find_header(lines: list[str]) -> _Header:
    nearest: tuple[int, int, list[str]] = (0, 1, list(NAMES))
    for number, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator in SEPARATORS:
            try:
                names = [name.strip() for name in next(_reader([line], separator), [])]
            except csv.Error:
                continue
            found = {
                role: [i for i, name in enumerate(names) if re.fullmatch(pattern, _plain(name))]
                for role, pattern in NAMES.items()
            }
            missing = [role for role, columns in found.items() if not columns]
            if missing:
                if len(NAMES) - len(missing) > nearest[0]:
                    nearest = (len(NAMES) - len(missing), number, missing)
                continue
            for role, columns in found.items():
                if len(columns) > 1:
                    both = " and ".join(repr(names[column]) for column in columns)
                    raise cells.BadLine(number, f"{both} could each be {role}. Rename one.")
            return _Header(number, separator, names, [columns[0] for columns in found.values()])
    _, number, missing = nearest
    raise cells.BadLine(
        number,
        f"found no column named {' or '.join(missing)}. A trace needs the header "
        f"{','.join(NAMES)}.",
    )


def _rows(lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    body = ("\n" if line.lstrip().startswith("#") else line for line in lines[header.lines :])
    reader = _reader(body, header.separator)
    ended = header.lines
    try:
        for raw in reader:
            line, ended = ended + 1, header.lines + reader.line_num
            row = [cell.strip() for cell in raw]
            if not any(row) or [cell.lstrip("\ufeff") for cell in row] == header.names:
                continue  # joined files repeat their header
            if len(row) <= max(header.columns) or any(row[len(header.names) :]):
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
