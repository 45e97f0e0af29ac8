"""The exception tree. An error says what went wrong and how to fix it, in separate fields."""

from __future__ import annotations

from ray_ckpt.front_end import Advice, FrontEnd

TYPE_CHECKING = False  # helper processes import this module, and `typing` would slow their start
if TYPE_CHECKING:
    from typing import Self

# An error as data that marshal can encode: the name of its nearest class in this module, its
# cause, its problem, its fix by the name of each front end, and the name of the front end in use.
PlainError = tuple[str, str, str, dict[str, str], str]


class CheckpointError(Exception):
    """Base of every error that ray-ckpt raises. Its message is `problem` followed by `fix`.

        raise NoRoom("The disk is full.", fix="Free some space.")
        raise NoSnapshot(problem, fix=lambda front_end: f"Set {front_end.spell('version')}.")

    Code that must tell two failures apart tests their classes, never their messages.
    """

    cause = "error"  # the kind of failure as one short, fixed word, for metrics
    front_end = FrontEnd.PYTHON  # for whose users `fix` is worded; see `errors_worded_for`
    _fixes: dict[str, str] = {}  # noqa: RUF012

    def __init__(self, *args: object, fix: str | Advice = "") -> None:
        super().__init__(*args)
        # The code that raises an error may run in another process and not know the front end.
        # So every wording is kept, as plain text that can be pickled.
        if fix:
            self._fixes = {it.name: fix if isinstance(fix, str) else fix(it) for it in FrontEnd}

    def __str__(self) -> str:
        problem = super().__str__()
        if problem.endswith("\n"):  # it ends with quoted output, so the fix gets its own line
            return problem + self.fix
        full_stop = "" if problem.endswith((".", ".)")) else "."
        return f"{problem}{full_stop} {self.fix}" if self.fix else problem

    @property
    def problem(self) -> str:
        """What went wrong."""
        return super().__str__() if self.fix else str(self)

    @property
    def fix(self) -> str:
        """What the user can do about it. It is empty if there is no advice."""
        return self.fix_for(self.front_end)

    def fix_for(self, front_end: FrontEnd) -> str:
        return self._fixes.get(front_end.name, "")

    def restated(self, problem: str) -> Self:
        """Return a copy with another `problem`. It has the same class, cause and fix."""
        error = type(self).__new__(type(self), problem)  # a subclass may have another __init__
        vars(error).update(vars(self))
        error.__cause__ = self.__cause__
        return error

    def to_plain(self) -> PlainError:
        """Return this error as plain data, to send to another process or to keep in a note."""
        kind = next(it.__name__ for it in type(self).__mro__ if it.__module__ == __name__)
        # When Ray wraps one of our errors, it puts an exception in `cause`.
        return kind, str(self.cause), self.problem, self._fixes, self.front_end.name


def from_plain(plain: PlainError) -> CheckpointError:
    """Undo `CheckpointError.to_plain`."""
    kind, cause, problem, fixes, front_end = plain
    error: CheckpointError = globals().get(kind, CheckpointError)(problem)
    vars(error).update(cause=cause, _fixes=fixes, front_end=FrontEnd[front_end])
    return error


class ConfigError(CheckpointError, ValueError):
    """A setting is wrong. The user gets this error; the replica does not start cold instead."""

    cause = "config"


class Unsupported(CheckpointError):
    """This node lacks something that snapshots need."""

    cause = "unsupported"


class NotCapturable(CheckpointError):
    """The workload uses or does something that a snapshot cannot keep."""

    cause = "not_capturable"


class NoSnapshot(CheckpointError):
    """No stored snapshot may be used."""

    cause = "miss"


class Damaged(CheckpointError):
    """Stored bytes are missing or differ from what was written."""

    cause = "damaged"


class StoreError(CheckpointError):
    """The store or the node cache cannot be used."""

    cause = "store"


class NoRoom(CheckpointError):
    """There is too little RAM, disk or GPU memory. Nothing was lost."""

    cause = "no_room"


class Busy(CheckpointError):
    """An engine cannot sleep until its running requests have finished. It goes on serving."""

    cause = "busy"


class RestoreFailed(CheckpointError):
    """CRIU, the driver, a hook or the canary rejected a restore."""

    cause = "restore_failed"


class DriverRefusedRestore(RestoreFailed):
    """The NVIDIA driver's restore call, cuCheckpointProcessRestore, failed."""


class Misread(RestoreFailed):
    """This node read wrong bytes from a sound snapshot, so its own hardware may be faulty."""


class EngineDied(CheckpointError):
    """The engine's process ended or stopped answering."""

    cause = "engine_died"
