"""How the owner reaches into one Python process of the engine."""

from collections.abc import Sequence
from typing import Any, Protocol


class Peer(Protocol):
    @property
    def pid(self) -> int:
        """As the process itself sees it. A restore keeps it."""

    def call(
        self, target: str, *args: Any, fds: Sequence[int] = (), timeout: float | None = 60
    ) -> Any:
        """Run `"module:function"` on a fresh thread of the process and return its result.

        Arguments and result are plain data. With `fds`, the function gets copies in the keyword
        `fds`, and must close them. A CheckpointError arrives as its own type, any other as
        CheckpointError with the traceback; a dead or silent process raises EngineDied.
        """
