"""Results that are saved as a run goes on, so that a failure or a time limit does not lose them."""

import argparse
import json
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.shared import Results


class TimeIsUp(BaseException):
    """It is no Exception, so that no code which the alarm interrupts takes it for its own error."""


class Report:
    def __init__(self, args: argparse.Namespace) -> None:
        self.results: Results = {"failures": []}
        self._output = args.output
        self._began = time.monotonic()
        self._deadline = self._began + args.time_limit

    def seconds_left(self) -> float:
        """At least one, so that what is at hand can still be recorded after the time limit."""
        return max(self._deadline - time.monotonic(), 1)

    def seconds_used(self) -> float:
        return time.monotonic() - self._began

    def add(self, results: Results) -> None:
        self.results |= results
        if self._output:
            self._output.write_text(json.dumps({"unfinished": self.results}, indent=1))

    def fail(self, why: str) -> None:
        self.add({"failures": [*self.results["failures"], why]})

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """End the block at the time limit or at SIGTERM. Record an error, and do not raise it."""

        def interrupt(*_: Any) -> None:
            raise TimeIsUp(f"stopped after {self.seconds_used():.0f} s")

        signal.signal(signal.SIGALRM, interrupt)
        previous = signal.signal(signal.SIGTERM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, self.seconds_left())
        try:
            yield
        except (Exception, SystemExit, TimeIsUp) as error:
            traceback.print_exc()
            self.fail(f"{type(error).__name__}: {error}")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGTERM, previous)


def add_time_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--time-limit",
        type=float,
        default=3600,
        help="seconds after which a run without a snapshot ends, and reports what it has",
    )
