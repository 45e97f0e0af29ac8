"""Parses the numbers and times in a trace. Ambiguous values are refused."""

import re
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from dateutil import parser

UNITS = {"s": "1", "ms": "1e-3", "us": "1e-6", "ns": "1e-9", "days": "86400"}
LONGEST_TRACE_S = 366 * 86_400
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '\u00a0\u202f\u2019\ufffd])\d{3}(\1\d{3})*((?!\1)[.,]0+)?")
_DAY_OR_MONTH = re.compile(r"(\d\d?)[-/.]\d")
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-][01]\d:\d\d)?")
_NO_DATE = datetime(1, 1, 1)


class BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class Column(NamedTuple):
    name: str
    lines: list[int]
    texts: list[str]

    def error(self, row: int, advice: str) -> BadLine:
        shown = repr(self.texts[row][:60]) if self.texts[row] else "empty"
        return BadLine(self.lines[row], f"{self.name} is {shown}. {advice}")


def counts(column: Column) -> list[float]:
    """Numbers of tokens. Since they are whole, 1,234 and 1.234 both have a thousands separator."""
    texts = column.texts
    if all(map(str.isdecimal, texts)):
        return list(map(float, texts))
    decimals = all(re.fullmatch(r"\d+[.,]000", text) for text in texts)
    if decimals and all(map(_GROUPED.fullmatch, texts)):
        raise column.error(0, "That may mark decimals or thousands. Write digits only.")
    values = []
    for row, text in enumerate(texts):
        grouped = None if decimals else _GROUPED.fullmatch(text)
        value = _number(text.replace(grouped[1], "") if grouped else text)
        if value is None or value < 0 or value != value.to_integral_value():
            raise column.error(row, "Give a whole number of tokens, 0 or more.")
        values.append(float(value))
    return values


def offsets(column: Column, unit: str | None) -> list[float]:
    """Each time in seconds after the earliest."""
    numeric = _number(column.texts[0]) is not None
    times = _from_numbers(column, unit) if numeric else _from_dates(column)
    if max(times) > LONGEST_TRACE_S:
        middle = sorted(times)[len(times) // 2]
        row = max(reversed(range(len(times))), key=lambda row: abs(times[row] - middle))
        raise column.error(row, "The trace would last over a year. Check this time and its unit.")
    return times


def _number(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _from_numbers(column: Column, unit: str | None) -> list[float]:
    values = []
    for row, text in enumerate(column.texts):
        if (value := _number(text)) is None:
            raise column.error(row, f"Give a number, as on line {column.lines[0]}.")
        values.append(value)
    commas = [row for row, text in enumerate(column.texts) if "," in text]
    if commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", column.texts[row]) for row in commas):
        raise column.error(
            commas[0], "The comma may mark decimals or thousands. Write 1.5 or 1500."
        )
    first, last = min(values), max(values)
    if unit is None:
        if 36_526 < first <= last < 55_000 and last - first < 32:  # the years 2000 to 2050
            raise column.error(
                0, "That may be seconds or a spreadsheet's date. Pass --time-unit s or days."
            )
        # The magnitude of a recent epoch time gives its unit.
        unit = "ns" if last > 1e17 else "us" if last > 1e14 else "ms" if last > 1e11 else "s"
    scale = Decimal(UNITS[unit])
    return [float((value - first) * scale) for value in values]


def _from_dates(column: Column) -> list[float]:
    # Only the differences matter, so 01/02/2024 is a problem only if its two readings disagree.
    readings, errors = [], []
    for day_first in (False, True) if _DAY_OR_MONTH.match(column.texts[0]) else (False,):
        try:
            moments = [_parse_date(column, row, day_first) for row in range(len(column.texts))]
            readings.append(_since_first(column, moments))
        except BadLine as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.line)
    for row, (one, other) in enumerate(zip(readings[0], readings[-1], strict=True)):
        if one != other:
            raise column.error(
                row, "The day or the month may come first. Write dates as 2024-01-31."
            )
    return readings[0]


def _since_first(column: Column, moments: list[datetime]) -> list[float]:
    for row, moment in enumerate(moments):
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise column.error(
                row, f"Give a time zone both here and on line {column.lines[0]}, or neither."
            )
    first = min(moments)
    return [(moment - first).total_seconds() for moment in moments]


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} may be one of several zones")
    return offset


def _parse_date(column: Column, row: int, day_first: bool) -> datetime:
    text = column.texts[row]
    leading = _DAY_OR_MONTH.match(text)
    try:
        if _ISO.fullmatch(text):  # a hundred times faster, for traces of millions
            return datetime.fromisoformat(text)
        first = day_first and bool(leading)
        moment: datetime = parser.parse(
            text.upper(), default=_NO_DATE, dayfirst=first, tzinfos=_zone
        )
        # Where one order gives no date, dateutil takes the other.
        in_order = not leading or int(leading[1]) == (moment.day if day_first else moment.month)
        if in_order and moment.year > 1 and re.search(r"\d[:T]\d", text.upper()):
            return moment
    except (ValueError, ArithmeticError):
        pass
    raise column.error(
        row, "Give a time such as 2024-01-31T18:17:03.979, or an epoch time on every line."
    )
