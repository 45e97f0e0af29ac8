"""The interface through which the owner runs functions in one process of the engine."""

from collections.abc import Callable
from typing import Protocol, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Peer(Protocol):
    @property
    def pid(self) -> int:
        """The process id inside the sandbox. A restore keeps it."""

    def call(self, function: Callable[[*Args], T], *args: *Args, timeout: float | None = 60) -> T:
        """Run a module's function on a new thread of the process; see rpc.calls.

        A CheckpointError arrives as its own type, any other error as a CheckpointError with the
        traceback. A process that has ended or does not answer raises EngineDied.
        """
