"""Measures how long each phase of a start takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Phases:
    """The seconds spent in each phase. Time one with `with phases("name"):`.

    A name with a dot is part of another phase, or ran at the same time as others, so it is left out
    when the phases are added up.
    """

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.add(name, time.perf_counter() - began)

    def add(self, name: str, seconds: float) -> None:
        self._seconds[name] = self._seconds.get(name, 0.0) + seconds

    def merge(self, names: tuple[str, ...], into: str) -> None:
        """Report the time of these phases under another name, so that they can be timed afresh."""
        self.add(into, sum(self._seconds.pop(name, 0.0) for name in names))

    def report(self) -> dict[str, float]:
        """Return the phases, the time outside any phase ("other"), and the "total"."""
        total = time.perf_counter() - self._began
        seconds = dict(self._seconds)
        counted = sum(value for name, value in seconds.items() if "." not in name)
        return {**seconds, "other": max(total - counted, 0.0), "total": total}


def describe_phases(report: dict[str, float]) -> list[str]:
    """Format each phase that is long enough to matter in a log, as in "lookup=0.12s"."""
    return [
        f"{phase.replace(' ', '_')}={seconds:.2f}s"
        for phase, seconds in report.items()
        if seconds >= 0.005 and phase != "total"
    ]
