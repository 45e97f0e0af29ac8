"""Starts, reaps and ends the processes under the supervisor."""

from __future__ import annotations

import os
import signal
import threading
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


class Children:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.statuses: dict[int, int] = {}

    def reap(self) -> None:
        with self.changed:
            try:
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    self.statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
            except ChildProcessError:
                pass
            self.changed.notify_all()

    def start(
        self,
        argv: Sequence[str],
        env: dict[str, str],
        output: tuple[int, int],
        prepare: Callable[[], None] = lambda: None,
    ) -> int:
        """Fork, call `prepare` in the child, and execute `argv`. `output` is stdout and stderr."""
        with self.changed:
            if pid := os.fork():
                self.statuses.pop(pid, None)
                return pid
            try:
                signal.set_wakeup_fd(-1)
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(output[0], 1)
                os.dup2(output[1], 2)
                for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
                    signal.signal(number, signal.SIG_DFL)
                prepare()
                os.execvpe(argv[0], list(argv), env)
            except BaseException as error:
                os.write(2, f"Cannot start {argv[0]}: {error}\n".encode(errors="replace"))
            finally:
                os._exit(127)

    def wait(self, pid: int, timeout: float) -> int | None:
        with self.changed:
            self.changed.wait_for(lambda: pid in self.statuses, timeout)
            return self.statuses.pop(pid, None)

    def end_all(self) -> None:
        """Kill all descendants, as the kernel does when a PID namespace ends.

        The children of a killed process become ours, so repeat until there are none.
        """
        with self.changed:
            while mine := children_by_parent().get(os.getpid()):
                for pid in mine:
                    os.kill(pid, signal.SIGKILL)
                for pid in mine:
                    os.waitpid(pid, 0)


def signal_if_alive(pid: int, number: int) -> None:
    """Send a signal, unless the supervisor's main thread has already reaped the process."""
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def children_by_parent() -> dict[int, list[int]]:
    family: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        family.setdefault(parent, []).append(int(name))
    return family


def descendants(root: int) -> list[int]:
    """All processes below `root`, with parents before their children."""
    family = children_by_parent()
    found = [root]
    for pid in found:
        found += family.get(pid, [])
    return found[1:]
