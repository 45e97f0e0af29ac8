"""The numbers and times in a trace. What could be read in two ways is refused, not guessed."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

UNITS = {"s": "1", "ms": "1e-3", "us": "1e-6", "ns": "1e-9", "days": "86400"}
LONGEST_TRACE_S = 366 * 86_400
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '\u00a0\u202f\u2019\ufffd])\d{3}(\1\d{3})*((?!\1)[.,]0+)?")
_DATE = re.compile(r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4}),?[ T]+(\d{1,2}):(.*?) ?([AP]M)?")
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[A-Z]*\.?"
_NAMED_DATES = [
    re.compile(rf"(?:[A-Z]+, )?{day_and_month},?[ -](?P<year>\d{{4}})(?P<rest>.*)")
    for day_and_month in (rf"(?P<day>\d\d?)[ -]{_MONTH}", rf"{_MONTH} (?P<day>\d\d?)")
]


class BadLine(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class Cell(NamedTuple):
    line: int
    column: str
    text: str

    def error(self, advice: str) -> BadLine:
        shown = repr(self.text[:60]) if self.text else "empty"
        return BadLine(self.line, f"{self.column} is {shown}. {advice}")


def counts(cells: list[Cell]) -> list[float]:
    """Numbers of tokens. Since they are whole, 1,234 and 1.234 both have a thousands separator."""
    decimals = all(re.fullmatch(r"\d+[.,]000", cell.text) for cell in cells)
    if decimals and all(_GROUPED.fullmatch(cell.text) for cell in cells):
        raise cells[0].error("That may mark decimals or thousands. Write digits only.")
    values = []
    for cell in cells:
        grouped = None if decimals else _GROUPED.fullmatch(cell.text)
        value = _number(cell.text.replace(grouped[1], "") if grouped else cell.text)
        if value is None or value < 0 or value != value.to_integral_value():
            raise cell.error("Give a whole number of tokens, 0 or more.")
        values.append(float(value))
    return values


def offsets(cells: list[Cell], unit: str | None) -> list[float]:
    """Each time in seconds after the earliest."""
    numeric = _number(cells[0].text) is not None
    times = _from_numbers(cells, unit) if numeric else _from_dates(cells)
    if max(times) > LONGEST_TRACE_S:
        middle = sorted(times)[len(times) // 2]
        _, farthest = max(zip((abs(time - middle) for time in times), cells, strict=True))
        raise farthest.error("The trace would last over a year. Check this time and its unit.")
    return times


def _number(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _from_numbers(cells: list[Cell], unit: str | None) -> list[float]:
    values = []
    for cell in cells:
        if (value := _number(cell.text)) is None:
            raise cell.error(f"Give a number, as on line {cells[0].line}.")
        values.append(value)
    commas = [cell for cell in cells if "," in cell.text]
    if commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell.text) for cell in commas):
        raise commas[0].error("The comma may mark decimals or thousands. Write 1.5 or 1500.")
    first, last = min(values), max(values)
    if unit is None:
        if 36_526 < first <= last < 55_000 and last - first < 32:  # the years 2000 to 2050
            raise cells[0].error(
                "That may be seconds or a spreadsheet's date. Pass --time-unit s or days."
            )
        # An epoch time of our era shows its unit by its size.
        unit = "ns" if last > 1e17 else "us" if last > 1e14 else "ms" if last > 1e11 else "s"
    scale = Decimal(UNITS[unit])
    return [float((value - first) * scale) for value in values]


def _from_dates(cells: list[Cell]) -> list[float]:
    # Only the differences matter, so 01/02/2024 is a problem only if its two readings disagree.
    readings, errors = [], []
    date = _DATE.fullmatch(cells[0].text.upper())
    for day_first in (False, True) if date and len(date[1]) < 4 else (False,):
        try:
            readings.append(_since_first(cells, [_moment(cell, day_first) for cell in cells]))
        except BadLine as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.line)
    for cell, one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise cell.error("The day or the month may come first. Write dates as 2024-01-31.")
    return readings[0]


def _since_first(cells: list[Cell], moments: list[datetime]) -> list[float]:
    for cell, moment in zip(cells, moments, strict=True):
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise cell.error(f"Give a time zone both here and on line {cells[0].line}, or neither.")
    first = min(moments)
    return [(moment - first).total_seconds() for moment in moments]


def _moment(cell: Cell, day_first: bool) -> datetime:
    text = " ".join(cell.text.upper().split())
    text = re.sub(r" ?(UTC|GMT)$", "Z", text)
    for pattern in _NAMED_DATES:
        if named := pattern.fullmatch(text):
            number = _MONTHS.index(named["month"]) + 1
            text = f"{named['year']}-{number}-{named['day']}{named['rest']}"
    if date := _DATE.fullmatch(text):
        year, month, day, hour, rest, half = date.groups()
        if len(year) < 4:
            month, day, year = (month, year, day) if day_first else (year, month, day)
        hours = int(hour) % 12 + (12 if half == "PM" else 0) if half else int(hour)
        rest = rest.replace(" ", "")
        text = f"{'20' * (len(year) == 2)}{year}-{month:0>2}-{day:0>2}T{hours:02}:{rest}"
    try:
        if len(text) > len("2024-01-31"):  # a date alone says nothing about arrivals
            moment = datetime.fromisoformat(text)
            return moment.astimezone(UTC) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        pass
    raise cell.error("Give a time such as 2024-01-31T18:17:03.979, or an epoch time on every line.")
