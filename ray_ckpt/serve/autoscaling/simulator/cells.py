"""Converts a trace's columns from text to numbers, and refuses ambiguous values."""

import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import NamedTuple, TypeVar

from dateutil import parser

T = TypeVar("T")

# The seconds in each unit of time.
UNITS = {"s": "1", "ms": "1e-3", "us": "1e-6", "ns": "1e-9", "days": "86400"}
LONGEST_TRACE_S = 366 * 86_400
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?")
# A whole number with thousands separators, such as 1,234 or 1 234,00. Group 1 is the separator.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '\u00a0\u202f\u2019\ufffd])\d{3}(\1\d{3})*((?!\1)[.,]0+)?")
# The start of a date such as 01/02/2024, in which either number could be the day.
_DAY_AND_MONTH = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.]\d+")
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-][01]\d:\d\d)?")


class BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class Column(NamedTuple):
    name: str
    lines: list[int]  # The line of the file that each text is on.
    texts: list[str]

    def error(self, row: int, advice: str) -> BadLine:
        shown = repr(self.texts[row][:60]) if self.texts[row] else "empty"
        return BadLine(self.lines[row], f"{self.name} is {shown}. {advice}")

    def convert(self, parse: Callable[[str], T | None], advice: str) -> list[T]:
        """Parse every text. The first one for which `parse` returns None is refused."""
        values: list[T] = []
        for text in self.texts:
            if (value := parse(text)) is None:
                raise self.error(len(values), advice)
            values.append(value)
        return values


def token_counts(column: Column) -> list[float]:
    """Counts are whole numbers, so both 1,234 and 1.234 contain a thousands separator.

    The exception is a column that was saved with three decimals, in which every value ends in .000.
    """
    has_decimals = all(re.fullmatch(r"\d+[.,]000", text) for text in column.texts)
    if has_decimals and all(map(_GROUPED.fullmatch, column.texts)):
        raise column.error(0, "That may mark decimals or thousands. Write digits only.")

    def parse(text: str) -> float | None:
        if text.isdecimal():
            return float(text)
        grouped = None if has_decimals else _GROUPED.fullmatch(text)
        value = _number(text.replace(grouped[1], "") if grouped else text)
        return float(value) if value is not None and 0 <= value == int(value) else None

    return column.convert(parse, "Give a whole number of tokens, 0 or more.")


def arrival_times(column: Column, unit: str | None) -> list[float]:
    """Return each time as seconds after the earliest. `unit` applies if the times are numbers."""
    is_numeric = _NUMBER.fullmatch(column.texts[0])
    times = _from_numbers(column, unit) if is_numeric else _from_dates(column)
    if max(times) > LONGEST_TRACE_S:
        # Name the time that is farthest from the others.
        median = sorted(times)[len(times) // 2]
        row = max(reversed(range(len(times))), key=lambda row: abs(times[row] - median))
        raise column.error(row, "The trace would last over a year. Check this time and its unit.")
    return times


def _number(text: str) -> Decimal | None:
    """Decimal keeps all 19 digits of an epoch time in nanoseconds, which a float would not."""
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _from_numbers(column: Column, unit: str | None) -> list[float]:
    values = column.convert(_number, f"Give a number, as on line {column.lines[0]}.")
    commas = [row for row, text in enumerate(column.texts) if "," in text]
    if commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", column.texts[row]) for row in commas):
        raise column.error(commas[0], "That may mark decimals or thousands. Write 1.5 or 1500.")
    first, last = min(values), max(values)
    # A spreadsheet counts days since 1900. These are its dates from 2000 to 2050, within a month.
    if unit is None and 36_526 < first <= last < 55_000 and last - first < 32:
        advice = "That may be seconds or a spreadsheet's date. Pass --time-unit s or days."
        raise column.error(0, advice)
    # The size of a recent epoch time shows its unit.
    unit = unit or ("ns" if last > 1e17 else "us" if last > 1e14 else "ms" if last > 1e11 else "s")
    scale = Decimal(UNITS[unit])
    return [float((value - first) * scale) for value in values]


def _from_dates(column: Column) -> list[float]:
    moments = column.convert(
        partial(_parse_date, day_first=_is_day_first(column)),
        "Give a time such as 2024-01-31T18:17:03.979, or an epoch time on every line.",
    )
    for row, moment in enumerate(moments):
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            advice = f"Give a time zone both here and on line {column.lines[0]}, or neither."
            raise column.error(row, advice)
    first = min(moments)
    return [(moment - first).total_seconds() for moment in moments]


def _is_day_first(column: Column) -> bool:
    """Whether 01/02/2024 is 1 February. A number above 12 anywhere in the column decides it.

    Only the differences between times matter, so a trace of a single day can be read either way.
    """
    dates = [date for date in map(_DAY_AND_MONTH.match, column.texts) if date]
    day_first = any(int(date[1]) > 12 for date in dates)
    if dates and day_first == any(int(date[2]) > 12 for date in dates):
        for row, text in enumerate(column.texts):
            if not text.startswith(dates[0][0]):
                advice = "The day or the month may come first. Write dates as 2024-01-31."
                raise column.error(row, advice)
    return day_first


def _parse_date(text: str, day_first: bool) -> datetime | None:
    """Return None unless the text gives both a date and a time of day."""
    try:
        if _ISO.fullmatch(text):  # This is a hundred times faster, for traces of millions of lines.
            return datetime.fromisoformat(text)
        # With `dayfirst`, dateutil would also read 2024/3/5 as 3 May.
        day_first = day_first and bool(_DAY_AND_MONTH.match(text))
        moment: datetime = parser.parse(
            text.upper(), default=datetime.min, dayfirst=day_first, tzinfos=_refuse_named_zone
        )
    except (ValueError, ArithmeticError):
        return None
    return moment if moment.year > 1 and re.search(r"\d[:tT]\d", text) else None


def _refuse_named_zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} may be one of several zones")
    return offset
